"""Reads a YAML file within limits, and without the habits of YAML that would change a job."""

import re
from pathlib import Path
from typing import Any

import yaml

from ray_eval.core.errors import InputError

MAX_CHARACTERS = 2 * 10**6
MAX_VALUES = 100_000
MAX_NESTING = 50
_TOO_LARGE = (
    f"a job file may have {MAX_CHARACTERS // 10**6} MB and {MAX_VALUES:,} values at most, with "
    "its aliases written out"
)
_EXPONENT = re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d{1,2}")
_SHRINK = "Divide the job, or name files by a glob."


def read_yaml(path: Path) -> tuple[Any, yaml.Node | None]:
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
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        if kind is yaml.ScalarNode and implicit[0] and _EXPONENT.fullmatch(value):
            return "tag:yaml.org,2002:float"
        is_odd = tag.endswith(":int") and not re.fullmatch(r"0|-?[1-9]\d*", value)
        return self.DEFAULT_SCALAR_TAG if is_odd or tag.endswith(":timestamp") else tag


def _refusal(problem: str, cure: str, at: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=at.start_mark, note=cure)
