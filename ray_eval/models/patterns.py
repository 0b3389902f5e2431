"""The models that one entry of a job stands for: itself, a glob's matches, or hub revisions."""

import re
from fnmatch import fnmatchcase

import huggingface_hub

from ray_eval.core.errors import InputError, summarize
from ray_eval.core.files import Location
from ray_eval.engines.torch.gguf_files import parts_of
from ray_eval.models.state_dicts import is_state_dict
from ray_eval.models.step_names import step_and_series
from ray_eval.spec.engine_options import is_gguf
from ray_eval.spec.job import Model, name_of

_WILDCARD = re.compile(r"[*?\[]")


def is_glob(source: str) -> bool:
    """A path that is there is taken as it is written."""
    return bool(_WILDCARD.search(source)) and not Location.parse(source).exists()


def members_of(model: Model) -> list[Model]:
    """Each with its name, its series and its step."""
    if model.revisions:
        members = [_revision(model, revision) for revision in _revisions(model)]
    elif is_glob(model.source):
        members = _matches(model)
    elif model.every:
        raise InputError(f"{model.source} is one model. 'every' goes with a glob or revisions.")
    else:
        return [_in_series(model, "", name_of(model)) if model.series else model]
    if model.every and members and all(member.step is None for member in members):
        raise InputError(f"{members[0].name} has no step in its name. Remove 'every'.")
    return [member for member in members if not (member.step or 0) % (model.every or 1)]


def _matches(model: Model) -> list[Model]:
    root, patterns = Location.parse(model.source), list[str]()
    while _WILDCARD.search(root.url) and not root.exists():
        root, patterns = root.parent, [root.name, *patterns]
    if "**" in patterns:
        raise InputError(f"{model.source}: write a * for each level of folders, in place of **.")
    found = {"": True}
    for pattern in patterns:
        found = {
            f"{path}/{name}".lstrip("/"): is_folder
            for path in filter(found.get, found)
            for name, is_folder in (root / path if path else root).entries().items()
            if fnmatchcase(name, pattern) and not name.startswith(".")
        }

    written = name_of(model)
    prefix = written.split("/")[: -len(patterns)] if _WILDCARD.search(written) else [written]
    return [
        _in_series(
            model.model_copy(update={"source": (root / path).url}),
            "/".join([*prefix, ""]),
            path,
            "/".join(patterns),
        )
        for path, is_folder in found.items()
        if is_folder or _is_model_file(model, path)
    ]


def _is_model_file(model: Model, name: str) -> bool:
    if model.factory or model.convert:
        return not model.marker or not name.endswith(model.marker.replace("{name}", ""))
    is_of_weights = bool(model.base) and is_state_dict(name.rpartition("/")[2])
    return is_of_weights or (is_gguf(name) and name == parts_of(name)[0])


def _revisions(model: Model) -> list[str]:
    named = [name for name in model.revisions if not _WILDCARD.search(name)]
    if patterns := [name for name in model.revisions if name not in named]:
        try:
            refs = huggingface_hub.list_repo_refs(model.source)
        except Exception as error:  # its HTTP client's errors come through as they are
            raise InputError(
                f"Cannot list the revisions of {model.source} ({summarize(error)}). Check the "
                "name, or list them in the job."
            ) from None
        every = (ref.name for ref in (*refs.branches, *refs.tags))
        named += [name for name in every if any(fnmatchcase(name, one) for one in patterns)]
    return list(dict.fromkeys(named))


def _revision(model: Model, revision: str) -> Model:
    member = model.model_copy(update={"revision": revision, "revisions": ()})
    return _in_series(member, f"{name_of(model)}@", revision)


def _in_series(model: Model, prefix: str, rest: str, pattern: str = "") -> Model:
    """The step is looked for in the `rest` of its name. The job's own step and series win."""
    step, series = step_and_series(rest, pattern)
    labels = {
        "name": prefix + rest,
        "step": step if model.step is None else model.step,
        "series": model.series or (series and prefix + series),
    }
    return model.model_copy(update=labels)
