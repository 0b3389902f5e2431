"""Expands a job's entry into its models, and reads each one's step and series from its name."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import huggingface_hub

from ray_eval.core.errors import InputError, summarize
from ray_eval.core.files import Location
from ray_eval.engines.gguf_header import parts_of
from ray_eval.models.file_names import is_state_dict, matches
from ray_eval.spec.engine_options import is_gguf, is_server
from ray_eval.spec.job import Model, name_of

_WILDCARD = re.compile(r"[*?\[]")

_NUMBER = r"(20\d\d-\d\d-\d\d|\d{1,12}(?:\.\d+)?k(?![a-z])|\d{1,15})(?!\d)"
_KEYWORD = "(?:step|(?<![a-z])iter(?:ation)?|checkpoint|ckpt|update)s?"  # but not "writer"
_STEPS = (
    re.compile(rf"^checkpoint_\d+_{_NUMBER}\.pt$"),  # fairseq puts the epoch first
    re.compile(rf"{_KEYWORD}[-_=. ]?{_NUMBER}", re.I),
    re.compile(rf"epoch[-_=]?{_NUMBER}", re.I),
    re.compile(rf"^{_NUMBER}(?:$|\.[a-z])", re.I),
    re.compile(r"^(?:model|snapshot|weights)[-_](\d{3,15})(?:$|\.[a-z])", re.I),
)
_UNNUMBERED = re.compile(rf"(?<![a-z]){_KEYWORD}[-_](?:final|last|latest|best)", re.I)
_NO_STEP = re.compile(r"(?:seed|run|trial|fold|rank)[-_=]?$", re.I)
_PRECISION = re.compile(r"(?<![a-z])(?:[it]?q(?:\d_)?|b?f)$", re.I)  # as in Q4_0, IQ3_M or F16
_SIZE = re.compile(r"(?:\.\d+)?[bm](?![a-z])", re.I)  # after a number, as in 7b or 1.5B
_STEP_FOLDER = re.compile(rf"(?:global[-_]?)?(?:{_KEYWORD}|epoch)[-_=.]?\d", re.I)
_NUMBERED_MODELS = re.compile(r"(?:seed|trial|fold|rank|version)s?|runs|models|experiments|jobs")
# What moves with the step. Any other number, such as a size or a seed, tells series apart.
_MOVING = re.compile(
    r"((?:^checkpoint|epoch|step|loss|ppl|perplexity|bpb|acc|accuracy|score|token|sample)s?[-_=]?)"
    r"\d+(?:\.\d+)?(?:e[-+]?\d+)?(?:[kmbt](?![a-z]))?"
    r"|(?<!\d)20\d\d[-_]?\d\d[-_]?\d\d(?:[-_T]?\d\d(?:[-_:]?\d\d){1,2})?(?!\d)"  # a date
    r"|(?<![a-z\d])(?=[a-f]*\d)[a-f\d]{7,}(?![a-z\d])"  # a hash, or a time in seconds
    r"|(?:(?<=^[-_])|(?<=\d[-_]))\d+\.\d{2,}(?![a-z\d])",  # a metric with no label
    re.I,
)


def is_glob(source: str) -> bool:
    """A path that exists is no glob, whatever its characters."""
    if is_server(source):
        return False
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


def without_later_parts(models: Sequence[Model]) -> list[Model]:
    """Keeps a split GGUF model once, though a shell has listed all of its files."""

    def is_repeat(model: Model) -> bool:
        first = parts_of(model.source)[0]
        return first != model.source and model.model_copy(update={"source": first}) in models

    return [model for model in models if not is_repeat(model)]


def read_step(name: str) -> tuple[int, str] | tuple[None, None]:
    """Returns the step and series of a model that is listed by name, as a glob would give them.

    No wildcard shows where the step is, so the name itself must leave no doubt.
    """
    *folders, last = name.split("/")
    found = _step_in(last, None)
    if not found:
        inner = [folder for folder in folders if _step_in(folder, None)][-1:]
        is_step = any(map(_STEP_FOLDER.match, inner))  # as in iter_0001000/hf
    elif found.start(1) == 0:  # a bare number
        is_step = bool(folders) and not _NUMBERED_MODELS.fullmatch(folders[-1].lower())
    else:
        is_step = not _SIZE.match(last, found.end(1))
    return _step_and_series(name) if is_step else (None, None)


def in_named_series(model: Model) -> Model:
    """Gives a model that is in no series the one that its name suggests, if any."""
    step, series = read_step(name_of(model))
    if model.series or not series:
        return model
    labels = {"series": series, "step": step if model.step is None else model.step}
    return model.model_copy(update=labels)


def place_of_series(series: str, source: str) -> str | None:
    """Returns the whole path, with * for the step, of a series that is named after its path."""
    parts = [part for part in series.split("/") if part not in ("", ".", "..", "~")]
    folders = posixpath.normpath(source).split("/")
    pattern = re.escape("/".join(parts)).replace(r"\*", ".*")
    if "*" not in series or not re.fullmatch(pattern, "/".join(folders[-len(parts) :])):
        return None
    return "/".join([*folders[: -len(parts)], *parts])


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
    found = dict(_walk(root, patterns))
    if not (model.factory or model.convert):  # A split file goes by its first part, even if lost.
        found = {
            path if is_folder else parts_of(path)[0]: is_folder for path, is_folder in found.items()
        }
    for path, is_folder in found.items():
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
    return is_gguf(name)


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
    step, series = _step_and_series(rest, pattern)
    labels = {
        "name": prefix + rest,
        "step": step if model.step is None else model.step,
        "series": model.series or (series and prefix + series),
    }
    return model.model_copy(update=labels)


# Steps in names.


def _step_and_series(name: str, pattern: str = "") -> tuple[int, str] | tuple[None, None]:
    """Returns the step in the deepest part of the name that has one, and the name with * for it.

    `pattern` is the glob that the name matches, part for part.
    """
    parts = name.split("/")
    patterns = pattern.split("/")
    last_starred = max((level for level, one in enumerate(patterns) if "*" in one), default=None)
    for level, part in reversed(list(enumerate(parts))):
        found = _step_in(part, patterns[level] if level == last_starred else None)
        if found:
            before = _MOVING.sub(r"\1*", part[: found.start(1)])
            after = _MOVING.sub(r"\1*", part[found.end(1) :])
            parts[level] = f"{before}*{after}"
            return _value(found[1]), "/".join(parts)
        if _UNNUMBERED.search(part):
            break
    return None, None


def _value(number: str) -> int:
    """Reads 1.5k as 1500, and a date as its digits."""
    if number[-1] in "kK":
        return round(float(number[:-1]) * 1000)
    return int(number.replace("-", ""))


def _step_in(part: str, pattern: str | None) -> re.Match[str] | None:
    for kind in _STEPS:
        matches = list(kind.finditer(part))
        if matches:
            return matches[-1]
    # A wildcard that stands for nothing but digits is a step too.
    start = (pattern or "").partition("*")[0]
    if not pattern or _NO_STEP.search(start) or _PRECISION.search(start):
        return None
    return re.fullmatch(re.escape(pattern).replace(r"\*", _NUMBER, 1), part)
