"""Reads a job from YAML or plain values, and words what is wrong with it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ray_eval.core.errors import InputError
from ray_eval.spec.engine_options import is_gguf
from ray_eval.spec.job import Corpus, Job, Model, is_on_hub, name_of, spelled_out
from ray_eval.spec.yaml_file import read_yaml


def read_job(path: Path, defaults: Mapping[str, Any] | None = None) -> Job:
    """The job in a file, whose paths are relative to that file."""
    given, tree = read_yaml(path := Path(os.path.expanduser(path)))  # noqa: PTH111
    if not isinstance(given, dict):
        raise InputError(f"{path} is not a job file. It needs the keys 'models' and 'corpora'.")
    job = make_job({"name": path.stem or None, **(defaults or {}), **given}, path, tree)
    return anchored(job, path.parent, out="out" in given)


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
        expanded = os.path.expanduser(source)  # noqa: PTH111 (Path's fails on an unknown user)
        return source if "://" in source else str(folder.absolute() / expanded)

    def placed(corpus: Corpus) -> Corpus:
        ids = corpus.exclude_ids
        if not isinstance(corpus.source, str):
            raise InputError("A corpus's source is one path. Give each its own entry, or a glob.")
        corpus = spelled_out(corpus) if is_on_hub(corpus, folder) else corpus
        return corpus.model_copy(
            update={
                "source": path(str(corpus.source)),
                "shots_from": corpus.shots_from and path(corpus.shots_from),
                "exclude_ids": path(ids) if isinstance(ids, str) else ids,
            }
        )

    def model_path(source: str | None) -> str | None:
        # What is not there on disk may be a name on the hub.
        on_disk = source and (
            source.startswith(".")
            or is_gguf(source)
            or re.search(r"[*?\[]", source)
            or Path(path(source)).exists()
        )
        return path(source) if source and on_disk else source

    def moved(model: Model) -> Model:
        is_path = model.source and (model.factory or model.convert or model.marker)
        return model.model_copy(
            update={
                "source": path(model.source) if is_path else model_path(model.source),
                "base": model_path(model.base),
                "code": path(model.code or ".") if model.factory or model.convert else None,
                "tokenizer": model_path(model.tokenizer),
                "name": name_of(model),
            }
        )

    gate = job.gate and job.gate.model_copy(update={"reference": moved(job.gate.reference)})
    return job.model_copy(
        update={
            "models": tuple(map(moved, job.models)),
            "corpora": tuple(map(placed, job.corpora)),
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
