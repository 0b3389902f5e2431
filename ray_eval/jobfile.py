"""Reads a job from YAML or plain values, and words what is wrong with it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ray_eval.engines.gguf_header import is_gguf
from ray_eval.errors import InputError
from ray_eval.job import Job, Model


def read_job(path: Path, defaults: Mapping[str, Any] | None = None) -> Job:
    """The job in a file, whose paths are relative to that file."""
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
        given = yaml.load(text, _UniqueKeys)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the job file's path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cure = "Indent with spaces." if "\\t" in str(error.problem) else "Mend the YAML there."
        raise InputError(f"{path}, line {line}: {error.problem}. {cure}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a YAML job file: {error}") from None
    if not isinstance(given, dict):
        raise InputError(f"{path} is not a job file. It needs the keys 'models' and 'corpora'.")
    job = make_job({**(defaults or {}), **given}, path, yaml.compose(text, yaml.SafeLoader))
    return anchored(job, path.expanduser().parent, out="out" in given)


def make_job(
    given: Mapping[str, Any], path: Path | None = None, tree: yaml.Node | None = None
) -> Job:
    try:
        return Job.model_validate(dict(given))
    except ValidationError as error:
        fault = error.errors()[0]
    keys = fault["loc"]
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing":
        keys, message = keys[:-1], f"the key {keys[-1]!r} is missing. Add it."
    elif fault["type"] == "string_type":
        message = "expected text. Write the value in quotes."
    elif fault["type"] in ("too_short", "tuple_type"):
        message = "expected one or more entries. List them."
    elif fault["type"] == "model_type":
        message = "expected a name, or keys with values."
    place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).lstrip(".")
    where = f"{path}, line {_line(tree, keys, message)}" if tree else ""
    raise InputError(": ".join(filter(None, [where, place, message])))


def anchored(job: Job, folder: Path, *, out: bool = True) -> Job:
    """The same job, with relative paths taken from `folder`."""

    def path(source: str) -> str:
        return source if "://" in source else str(folder.absolute() / Path(source).expanduser())

    def model_path(source: str | None) -> str | None:
        # What is not there on disk may be a name on the hub.
        on_disk = source and (
            source.startswith(".") or is_gguf(source) or Path(path(source)).exists()
        )
        return path(source) if source and on_disk else source

    def moved(model: Model) -> Model:
        return model.model_copy(
            update={
                "source": model_path(model.source),
                "tokenizer": model_path(model.tokenizer),
                "name": model.name or (None if model.revision else model.source.rstrip("/")),
            }
        )

    gate = job.gate and job.gate.model_copy(update={"reference": moved(job.gate.reference)})
    return job.model_copy(
        update={
            "models": tuple(map(moved, job.models)),
            "corpora": tuple(c.model_copy(update={"source": path(c.source)}) for c in job.corpora),
            "gate": gate,
            "out": path(job.out) if out else job.out,
        }
    )


def _line(node: yaml.Node, keys: tuple[int | str, ...], message: str) -> int:
    """The line of the value at `keys`, or of the unknown key in it that the message names."""
    for key in keys:
        if isinstance(node, yaml.SequenceNode) and isinstance(key, int):
            node = node.value[key]
        elif isinstance(node, yaml.MappingNode):
            node = next((value for name, value in node.value if name.value == key), node)
    if isinstance(node, yaml.MappingNode):
        names = (name for name, _ in node.value if f"unknown key {name.value!r}" in message)
        node = next(names, node)
    return int(node.start_mark.line) + 1


class _UniqueKeys(yaml.SafeLoader):
    """YAML lets the last of two equal keys win, which would drop half a job in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"the key {key.value!r} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)
