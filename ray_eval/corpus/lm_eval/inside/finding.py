"""Finds a task by its name or its file, and refuses what cannot be scored before data is loaded."""

import functools
import json
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import lm_eval.tasks
from lm_eval.tasks.manager import Entry, Kind, TaskIndex, TaskManager, load_yaml

from ray_eval.core.errors import InputError
from ray_eval.core.fingerprints import Memo
from ray_eval.spec.job import LM_EVAL

Config = dict[str, Any]

OWN_TASKS = Path(lm_eval.tasks.__file__).parent
GENERATES = "generates text. Run it with lm-eval: only log-likelihoods are scored here."
_MOST_NAMED = 5


class Found(NamedTuple):
    manager: TaskManager
    """It knows the task or the group, and all its members."""
    key: str
    """The name to load it by."""
    files: set[Path]
    """Its YAML files, and those that they include."""


def find(name: str) -> Found:
    manager = TaskManager(include_defaults=False)
    index = manager.task_index
    key = name
    if name.startswith("/"):
        key = _add_file(Path(name), index)
    else:
        index.update(_own_index())
        if name not in index:
            raise InputError(f"lm-eval has no task, group or tag {name!r}. {_nearest(name)}")

    configs = dict(_entries_of(key, {}, index))
    tasks = {one: config for one, config in configs.items() if not _is_group(config)}
    refused = {task: why for task, config in tasks.items() if (why := _why_refused(task, config))}
    if refused:
        task, why = next(iter(refused.items()))
        others = [f"{LM_EVAL}{other}" for other in tasks if other not in refused]
        cure = f" Give its other members by name: {', '.join(others[:_MOST_NAMED])}."
        raise InputError(f"{LM_EVAL}{name}: {task} {why}{cure if others else ''}")
    files = [index[one].yaml_path for one in configs if one in index]
    return Found(manager, key, {one for file in files for one in _with_includes(file)})


def _add_file(file: Path, index: dict[str, Entry]) -> str:
    """A group's members are looked for in its folder, and then among lm-eval's own."""
    if not file.is_file():
        raise InputError(f"{file}: no such file. Give the YAML file of a task or a group.")
    config = load_yaml(file, resolve_func=False)
    name = config.get("group") or config.get("task")
    if not isinstance(name, str) or (
        _is_group(config) and not isinstance(config.get("task"), list)
    ):
        raise InputError(
            f"{file} is neither a task nor a group. A task has its name under 'task', and any "
            "labels under 'tag'. A group has its name under 'group', and a list under 'task'."
        )
    if "group" in config:
        index.update(TaskIndex.build([file.parent]))
    own: dict[str, Entry] = {}
    TaskIndex.process_cfg(config, file, own)
    index[name] = own[name]
    return name


def _entries_of(name: str, overrides: Config, index: dict[str, Entry]) -> Iterator[tuple[str, Any]]:
    """Yields each group's and task's name and keys, as lm-eval will put them together."""
    if name not in index:
        index.update(_own_index() | index)
    entry = index.get(name)
    if entry and entry.kind is Kind.TAG:
        for member in sorted(entry.tags):
            yield from _entries_of(member, overrides, index)
        return
    config = load_yaml(entry.yaml_path, resolve_func=False) if entry else overrides
    if not _is_group(config):
        yield name, config | overrides
        return
    yield name, config
    inherited = {key: value for key, value in (config | overrides).items() if key != "group"}
    for member in config.get("task") or ():
        own = member if isinstance(member, dict) else {"task": member}
        if own_name := own.get("group") or own.get("task"):  # lm-eval refuses any other.
            yield from _entries_of(own_name, inherited | own, index)


def _is_group(config: Config) -> bool:
    return "group" in config and "class" not in config


def _with_includes(file: Path) -> Iterator[Path]:
    yield file.resolve()
    included = load_yaml(file, resolve_func=False, recursive=False).get("include") or []
    for name in included if isinstance(included, list) else [included]:
        yield from _with_includes(file.resolve().parent / name)


def _why_refused(task: str, config: Config) -> str | None:
    if "class" in config:  # Only its code knows.
        return None
    if not config.keys() & {"dataset_path", "custom_dataset"}:
        return f"is not known, or has no dataset_path. {_nearest(task)}"
    if config.get("output_type", "generate_until") == "generate_until":
        return GENERATES
    if config.get("doc_to_image") or config.get("doc_to_audio"):
        return "needs images or sound. Run it with lm-eval: only text is scored here."
    if config.get("filter_list"):
        return "has a filter_list, which is not applied here. Do that in its process_results."
    if config.get("unsafe_code"):
        return "is marked with unsafe_code. If you trust it, make a copy without that key."
    return None


def _nearest(name: str) -> str:
    names = _own_index()
    word = name.lower().replace("-", "_")
    containing = sorted((one for one in names if word in one), key=len)
    close = [*get_close_matches(word, names, cutoff=0.8), *containing[:_MOST_NAMED]]
    close = list(dict.fromkeys(close or get_close_matches(word, names)))[:_MOST_NAMED]
    return f"The nearest names: {', '.join(close)}." if close else "`lm-eval ls tasks` lists them."


@functools.cache
def _own_index() -> dict[str, Entry]:
    """Reading its 13,000 files takes ten seconds, so this machine remembers where each name is."""
    files = sorted(map(str, OWN_TASKS.rglob("*.yaml")))
    stamps = [[file, Path(file).stat().st_mtime_ns] for file in files]
    memo = Memo("lm-eval-names", [lm_eval.__version__, stamps], is_fact=True)
    text = memo.read()
    if text is None:
        entries = TaskManager().task_index.values()
        rows = [[e.name, e.kind.name, str(e.yaml_path or ""), sorted(e.tags)] for e in entries]
        text = json.dumps(rows)
        memo.write(text)
    return {
        name: Entry(name, Kind[kind], Path(path) if path else None, tags=set(tags))
        for name, kind, path, tags in json.loads(text)
    }
