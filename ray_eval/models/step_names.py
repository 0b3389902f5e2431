"""Reads a checkpoint's training step, and the series that it belongs to, from its name."""

import re

_NUMBER = r"(20\d\d-\d\d-\d\d|\d{1,12}(?:\.\d+)?k(?![a-z])|\d{1,15})(?!\d)"
_KEYWORD = "(?:step|iter(?:ation)?|checkpoint|ckpt|update)s?"
_STEPS = (
    re.compile(rf"^checkpoint_\d+_{_NUMBER}\.pt$"),  # fairseq puts the epoch first
    re.compile(rf"{_KEYWORD}[-_=. ]?{_NUMBER}", re.I),
    re.compile(rf"epoch[-_=]?{_NUMBER}", re.I),
    re.compile(rf"^{_NUMBER}(?:$|\.[a-z])", re.I),
)
_UNNUMBERED = re.compile(rf"(?<![a-z]){_KEYWORD}[-_](?:final|last|latest|best)", re.I)
_NO_STEP = re.compile(r"(?:seed|run|trial|fold|rank)[-_=]?$", re.I)
# What moves with the step. Any other number, such as a size or a seed, tells series apart.
_MOVING = re.compile(
    r"((?:^checkpoint|epoch|step|loss|ppl|perplexity|bpb|acc|accuracy|score|token|sample)s?[-_=]?)"
    r"\d+(?:\.\d+)?(?:e[-+]?\d+)?(?:[kmbt](?![a-z]))?"
    r"|(?<!\d)20\d\d[-_]?\d\d[-_]?\d\d(?:[-_T]?\d\d(?:[-_:]?\d\d){1,2})?(?!\d)"  # a date
    r"|(?<![a-z\d])(?=[a-f]*\d)[a-f\d]{7,}(?![a-z\d])"  # a hash, or a time in seconds
    r"|(?:(?<=^[-_])|(?<=\d[-_]))\d+\.\d{2,}(?![a-z\d])",  # a metric with no label
    re.I,
)


def step_and_series(name: str, pattern: str = "") -> tuple[int, str] | tuple[None, None]:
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
    if pattern and not _NO_STEP.search(pattern.partition("*")[0]):
        return re.fullmatch(re.escape(pattern).replace(r"\*", _NUMBER, 1), part)
    return None
