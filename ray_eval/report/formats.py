"""Writes numbers, measures and names as text."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ray_eval.core.errors import printable

if TYPE_CHECKING:  # `ray-eval check` runs without polars
    from ray_eval.store.columns import Interval

_LONGEST_NAME = 120
_MOST_NAMES = 3


def number(value: float | None, digits: int, sign: str = "") -> str:
    if value is None:
        return "–"
    fits = not value or 0.5 * 10**-digits <= abs(value) < 10 ** (7 - digits)
    return f"{value:{sign}.{digits}f}" if fits else f"{value:{sign}.2e}"


def count(value: int | None) -> str:
    return "–" if value is None else f"{value:,}"


def plural(amount: int, noun: str) -> str:
    return f"1 {noun}" if amount == 1 else f"{amount:,} {noun}s"


def percent(share: float | None) -> str:
    """Writes as many digits as it takes to tell the share from none and from all."""
    if share is None:
        return "–"
    if 0.999999 < share < 1:
        return "> 99.9999%"
    if 0.99995 <= share < 1:
        digits = min(math.ceil(-math.log10(1 - share)) - 2, 4)
        return f"{share:.{digits}%}"
    return f"{number(100 * share, 2)}%"


def score_text(value: float | None, is_accuracy: bool) -> str:
    """Writes an accuracy, or else bits per byte or a suite's score, which may be exactly 0."""
    return percent(value) if is_accuracy else number(value and round(value, 12) + 0, 4)


def points(change: float) -> str:
    return f"{number(100 * change, 2, '+')} points"


def small(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:.4g}" if value >= 0.001 or not value else f"{value:.2e}"


def rise(ratio: float | None) -> str:
    if ratio is None:  # too large for a float
        return "×∞"
    return f"{ratio - 1:+.1%}" if ratio < 10 else f"×{ratio:.3g}"


def size(byte_count: int | None) -> str:
    if byte_count is None:
        return "–"
    power = min((len(str(byte_count)) - 1) // 3, 4)
    unit = ("B", "KB", "MB", "GB", "TB")[power]
    return f"{byte_count / 1000**power:.4g} {unit}"


def interval(estimate: "Interval", digits: int) -> tuple[str, str]:
    """Returns the texts of two columns: the value, and its interval."""
    if estimate.low is None:
        return number(estimate.value, digits), "–"
    ends = f"{number(estimate.low, digits)} – {number(estimate.high, digits)}"
    return number(estimate.value, digits), ends


class Measure(NamedTuple):
    title: str
    write: Callable[[float], str]


# The measures of a comparison, by their columns. scripts/figures.js writes them alike.
MEASURES = {
    "score_delta": Measure("score change", lambda value: number(round(value, 12) + 0, 4, "+")),
    "acc_delta": Measure("accuracy change", points),
    "acc_norm_delta": Measure("normalized accuracy change", points),
    "answer_share_delta": Measure("answer share change", points),
    "ppl_ratio": Measure("ppl ratio", lambda value: number(value, 4)),
    "ppl_delta": Measure("ppl change", lambda value: number(value, 3, "+")),
    "bpb_delta": Measure("bits/byte change", lambda value: number(value, 5, "+")),
    "kld": Measure("KLD", small),
    "sampled_kld": Measure("sampled KLD", small),
    "top1_agreement": Measure("top-1 agreement", percent),
    "rms_dp": Measure("RMS Δp", percent),
    "confident_flip_rate": Measure("flips where 90% sure", percent),
    "chat_template": Measure("share of chats with other tokens", percent),
}


def measure_of(name: str) -> Measure:
    """Also takes the change in a task's own metric, which a gate may check."""
    own = Measure(f"{short(name.removesuffix('_delta'))} change", lambda x: number(x, 4, "+"))
    return MEASURES.get(name, own)


def one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n")


def short(text: str) -> str:
    """Puts a name on one line. A long one is cut in the middle, where a path says least."""
    line = one_line(text)
    half = _LONGEST_NAME // 2
    return line if len(line) <= _LONGEST_NAME else f"{line[:half]}…{line[-half:]}"


def span(first: int, last: int) -> str:
    return f"{first}–{last}" if last > first else str(first)


def short_id(evaluation_id: str) -> str:
    return evaluation_id[:6]


def listed(*words: str) -> str:
    """Joins the words that are not empty with commas."""
    return ", ".join(filter(None, words))


def joined(words: Sequence[str]) -> str:
    """Returns a text such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def some(names: Sequence[str]) -> str:
    """Joins the first few, and counts the rest."""
    shown = list(names)
    if len(names) > _MOST_NAMES + 1:
        shown[_MOST_NAMES:] = [f"{len(names) - _MOST_NAMES:,} more"]
    return joined(shown)


def noted(text: str, note: str) -> str:
    return f"{text} ({note})" if note else text


def sample_mark(share_scored: float) -> str:
    return f"{min(share_scored, 0.999):.1%} sample" if share_scored < 1 else ""
