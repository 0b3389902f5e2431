"""What came of trying one path, and how far that is from the plain pass."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ray_eval.core.errors import is_out_of_memory, summarize

FLOAT32_LIMIT = 1e-3  # nats
TIMES_PLAIN = 3  # in 16 bits, of what Transformers itself differs by in that dtype


@dataclass(frozen=True)
class Outcome:
    path: str
    values: dict[str, NDArray[Any]] = field(default_factory=dict)
    """For each target, under the names of the plain pass's."""
    seconds: float | None = None
    peak_bytes: int | None = None
    fast_paths: tuple[str, ...] = ()
    """Those that were in use besides."""
    status: str | None = None
    """`skipped` or `failed`, where there are no values."""
    remark: str | None = None


def of_error(path: str, error: BaseException) -> Outcome:
    told = summarize(error)
    lacks_room = is_out_of_memory(error) or re.search(
        "available (KV cache )?memory|Free memory", told
    )
    return Outcome(path, status="skipped" if lacks_room else "failed", remark=told)


def judged(found: Outcome, exact: Outcome, rounded: Outcome) -> dict[str, Any]:
    """By the value that is nearest its limit. `rounded` is the plain pass in the same dtype."""
    if not found.values:
        return {"status": found.status}

    def difference(outcome: Outcome, name: str) -> float:
        gaps = outcome.values[name].astype(float) - exact.values[name]
        return float(np.nan_to_num(np.sqrt(np.mean(gaps**2)), nan=np.inf, posinf=np.inf))

    def limit(name: str) -> float:
        return max(FLOAT32_LIMIT, TIMES_PLAIN * difference(rounded, name))

    if not np.isfinite(limit("logprob")):
        return {"status": "skipped", "remark": "Transformers overflows in this dtype too"}
    worst = max(found.values, key=lambda name: difference(found, name) / limit(name))
    is_ok = difference(found, worst) <= limit(worst)
    figures = {"measure": worst, "difference": difference(found, worst), "limit": limit(worst)}
    return figures | {"status": "ok" if is_ok else "mismatch"}
