"""The models that one entry of a job stands for: itself, a glob's matches, or hub revisions."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

import huggingface_hub

from ray_eval.core.errors import InputError, summarize
from ray_eval.core.files import Location
from ray_eval.engines.torch.gguf_files import parts_of
from ray_eval.models.file_names import is_state_dict, matches
from ray_eval.models.step_names import step_and_series
from ray_eval.spec.engine_options import is_gguf
from ray_eval.spec.job import Model, name_of

_WILDCARD = re.compile(r"[*?\[]")


def is_glob(source: str) -> bool:
    """A path that exists is no glob, whatever its characters."""
    return bool(_WILDCARD.search(source)) and not Location.parse(source).exists()


def members_of(model: Model) -> list[Model]:
    """Expands an entry into its models, and gives each its name, series and step."""
    if model.revisions:
        members = [_revision(model, revision) for revision in _revisions(model)]
    elif is_glob(model.source):
        members = _glob_matches(model)
    elif model.every:
        raise InputError(f"{model.source} is one model. 'every' goes with a glob or revisions.")
    else:
        return [_in_series(model, "", name_of(model)) if model.series else model]
    if not model.every:
        return members
    if members and all(member.step is None for member in members):
        raise InputError(f"{members[0].name} has no step in its name. Remove 'every'.")
    return [member for member in members if (member.step or 0) % model.every == 0]


def _glob_matches(model: Model) -> list[Model]:
    root = Location.parse(model.source)
    patterns: list[str] = []
    while _WILDCARD.search(root.url) and not root.exists():
        patterns.insert(0, root.name)
        root = root.parent
    if "**" in patterns:
        raise InputError(f"{model.source}: write a * for each level of folders, in place of **.")

    # A name that the job gives takes the place of the root.
    name = name_of(model)
    root_parts = name.split("/")[: -len(patterns)] if _WILDCARD.search(name) else [name]
    prefix = "".join(f"{part}/" for part in root_parts)
    members = []
    for path, is_folder in _walk(root, patterns):
        if is_folder or _is_model_file(model, path):
            member = model.model_copy(update={"source": (root / path).url})
            members.append(_in_series(member, prefix, path, "/".join(patterns)))
    return members


def _walk(folder: Location, patterns: list[str]) -> Iterator[tuple[str, bool]]:
    """Yields each relative path that matches one pattern a level, and whether it is a folder."""
    if not patterns:
        return
    pattern, *deeper = patterns
    for name, is_folder in folder.entries().items():
        if name.startswith(".") or not fnmatchcase(name, pattern):
            continue
        if not deeper:
            yield name, is_folder
        elif is_folder:
            for path, ends_in_folder in _walk(folder / name, deeper):
                yield f"{name}/{path}", ends_in_folder


def _is_model_file(model: Model, name: str) -> bool:
    if model.factory or model.convert:
        return not model.marker or not name.endswith(model.marker.replace("{name}", ""))
    if model.base and is_state_dict(name.rpartition("/")[2]):
        return True
    return is_gguf(name) and name == parts_of(name)[0]


def _revisions(model: Model) -> list[str]:
    named = [name for name in model.revisions if not _WILDCARD.search(name)]
    patterns = [name for name in model.revisions if name not in named]
    if patterns:
        try:
            refs = huggingface_hub.list_repo_refs(model.source)
        except Exception as error:  # its HTTP client's errors come through as they are
            raise InputError(
                f"Cannot list the revisions of {model.source} ({summarize(error)}). Check the "
                "name, or list them in the job."
            ) from None
        named += [ref.name for ref in (*refs.branches, *refs.tags) if matches(ref.name, patterns)]
    return list(dict.fromkeys(named))


def _revision(model: Model, revision: str) -> Model:
    member = model.model_copy(update={"revision": revision, "revisions": ()})
    return _in_series(member, f"{name_of(model)}@", revision)


def _in_series(model: Model, prefix: str, rest: str, pattern: str = "") -> Model:
    """Names the model, and reads its step and series from `rest` unless the job gives them."""
    step, series = step_and_series(rest, pattern)
    labels = {
        "name": prefix + rest,
        "step": step if model.step is None else model.step,
        "series": model.series or (series and prefix + series),
    }
    return model.model_copy(update=labels)
