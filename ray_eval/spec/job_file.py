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
from ray_eval.spec.job import (
    LM_EVAL,
    Corpus,
    Job,
    Model,
    is_of_lm_eval,
    is_on_hub,
    lm_eval_file,
    name_of,
    spelled_out,
)

# Plainer words than pydantic's, by its type of error.
_MESSAGES = {
    "string_type": "expected text. Write the value in quotes.",
    "too_short": "expected one or more entries. List them.",
    "tuple_type": "expected one or more entries. List them.",
    "model_type": "expected a name, or keys with values.",
}

MAX_CHARACTERS = 2 * 10**6
MAX_VALUES = 100_000
MAX_NESTING = 50
_TOO_LARGE = (
    f"a job file may have {MAX_CHARACTERS // 10**6} MB and {MAX_VALUES:,} values at most, with "
    "its aliases written out"
)
_EXPONENT = re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d{1,2}")
_SHRINK = "Divide the job, or name files by a glob."


def read_job(path: Path, defaults: Mapping[str, Any] | None = None) -> Job:
    """Reads the job in a file, whose paths are relative to that file."""
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's fails on an unknown user)
    given, tree = _read_yaml(path)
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


def gate_as_given(job: Job, mode: str = "python") -> dict[str, Any] | None:
    """Keeps apart the limits that were asked for and the defaults, even where they are equal."""
    return job.gate.model_dump(mode=mode, exclude_unset=True) if job.gate else None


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
    if is_of_lm_eval(corpus):
        file = lm_eval_file(corpus)
        update["source"] = LM_EVAL + _path(file, folder) if file else str(corpus.source)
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


# YAML within limits, and without those of its habits that would change a job.


def _read_yaml(path: Path) -> tuple[Any, yaml.Node | None]:
    """Returns the file's values, and the tree that knows their lines."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the job file's path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path}: {_TOO_LARGE}. {_SHRINK}")
    try:
        loader = _Loader(text)
        tree = loader.get_single_node()
        return tree and loader.construct_document(tree), tree
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cure = "Indent with spaces." if "\\t" in str(error.problem) else "Fix the YAML there."
        raise InputError(f"{path}, line {line}: {error.problem}. {error.note or cure}") from None
    except (yaml.YAMLError, AttributeError, LookupError, ValueError) as error:
        raise InputError(f"{path} is not a YAML job file: {error}") from None


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._values = 0
        self._characters = 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts as it goes, so that a file past a limit is not parsed to its end."""
        event: Any = self.peek_event()  # type: ignore[no-untyped-call]
        if self._depth >= MAX_NESTING:
            raise _refusal(f"values nest over {MAX_NESTING} deep", "Flatten them.", event)
        values_before = self._values
        characters_before = self._characters
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._values += 1
            if isinstance(node, yaml.ScalarNode):
                self._characters += len(node.value)
            self._sizes[node] = self._values - values_before, self._characters - characters_before
        elif node in self._sizes:
            self._values += self._sizes[node][0]
            self._characters += self._sizes[node][1]
        else:
            raise _refusal("this alias refers to itself", "Write it out.", event)
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise _refusal(_TOO_LARGE, _SHRINK, event)
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        """YAML lets the last of two equal keys win, which would drop half a job in silence."""
        node = super().compose_mapping_node(anchor)
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        seen = set()
        for key in keys:
            if key.value in seen:
                raise _refusal(f"the key {key.value!r} is given twice", "Keep one.", key)
            seen.add(key.value)
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """YAML takes 1e3 for text, 0512 for 330 and 1:30 for 90. Those last two stay text here."""
        tag = super().resolve(kind, value, implicit)
        if kind is yaml.ScalarNode and implicit[0] and _EXPONENT.fullmatch(value):
            return "tag:yaml.org,2002:float"
        is_odd = tag.endswith(":int") and not re.fullmatch(r"0|-?[1-9]\d*", value)
        return self.DEFAULT_SCALAR_TAG if is_odd or tag.endswith(":timestamp") else tag


def _refusal(problem: str, cure: str, at: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=at.start_mark, note=cure)
