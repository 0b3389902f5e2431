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

# Plainer words than pydantic's, by its type of error.
_MESSAGES = {
    "string_type": "expected text. Write the value in quotes.",
    "too_short": "expected one or more entries. List them.",
    "tuple_type": "expected one or more entries. List them.",
    "model_type": "expected a name, or keys with values.",
}


def read_job(path: Path, defaults: Mapping[str, Any] | None = None) -> Job:
    """Reads the job in a file, whose paths are relative to that file."""
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's fails on an unknown user)
    given, tree = read_yaml(path)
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
    message = _MESSAGES.get(fault["type"], fault["msg"].removeprefix("Value error, "))
    if fault["type"] == "missing":
        message = f"the key {keys[-1]!r} is missing. Add it."
        keys = keys[:-1]
    place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).lstrip(".")
    where = f"{path}, line {_line(tree, keys, message)}" if tree else ""
    raise InputError(": ".join(part for part in (where, place, message) if part))


def anchored(job: Job, folder: Path, *, out: bool = True) -> Job:
    """Returns the same job, with its relative paths taken from `folder`."""
    update: dict[str, Any] = {
        "models": tuple(_anchored_model(model, folder) for model in job.models),
        "corpora": tuple(_anchored_corpus(corpus, folder) for corpus in job.corpora),
    }
    if job.gate:
        reference = _anchored_model(job.gate.reference, folder)
        update["gate"] = job.gate.model_copy(update={"reference": reference})
    if out:
        update["out"] = _path(job.out, folder)
    return job.model_copy(update=update)


def _anchored_corpus(corpus: Corpus, folder: Path) -> Corpus:
    if not isinstance(corpus.source, str):
        raise InputError("A corpus's source is one path. Give each its own entry, or a glob.")
    if is_on_hub(corpus, folder):
        corpus = spelled_out(corpus)
    update = {"source": _path(str(corpus.source), folder)}
    if corpus.shots_from:
        update["shots_from"] = _path(corpus.shots_from, folder)
    if isinstance(corpus.exclude_ids, str):
        update["exclude_ids"] = _path(corpus.exclude_ids, folder)
    return corpus.model_copy(update=update)


def _anchored_model(model: Model, folder: Path) -> Model:
    runs_code = model.factory or model.convert
    if model.source and (runs_code or model.marker):
        source: str | None = _path(model.source, folder)
    else:
        source = _path_or_hub_name(model.source, folder)
    update = {
        "name": name_of(model),
        "source": source,
        "base": _path_or_hub_name(model.base, folder),
        "tokenizer": _path_or_hub_name(model.tokenizer, folder),
        "code": _path(model.code or ".", folder) if runs_code else None,
    }
    return model.model_copy(update=update)


def _path(source: str, folder: Path) -> str:
    if "://" in source:
        return source
    return str(folder.absolute() / os.path.expanduser(source))  # noqa: PTH111


def _path_or_hub_name(source: str | None, folder: Path) -> str | None:
    if not source:
        return source
    path = _path(source, folder)
    looks_like_path = source.startswith(".") or is_gguf(source) or re.search(r"[*?\[]", source)
    return path if looks_like_path or Path(path).exists() else source


def _line(node: yaml.Node, keys: tuple[int | str, ...], message: str) -> int:
    """Finds the line of the value at `keys`, or of the unknown key in it that the message names."""
    for key in keys:
        if isinstance(node, yaml.SequenceNode) and isinstance(key, int):
            node = node.value[key]
        elif isinstance(node, yaml.MappingNode):
            node = next((value for name, value in node.value if name.value == key), node)
    if isinstance(node, yaml.MappingNode):
        names = (name for name, _ in node.value if f"unknown key {name.value!r}" in message)
        node = next(names, node)
    return int(node.start_mark.line) + 1
