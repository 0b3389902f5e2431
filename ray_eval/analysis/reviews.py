"""What a run finds out about one result, or about one score on a suite."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ray_eval.analysis.verdicts import REGRESSED, REPORTED_BEFORE, Verdict
from ray_eval.store.records import Change, Result


@dataclass
class Review:
    result: Result
    min_change: float
    is_in_job: bool = True
    """Is false for the stored step after one that the job has scored late."""
    changes: list[Change] = field(default_factory=list)
    """Those that no earlier run has stored."""
    remarks: list[Verdict] = field(default_factory=list)
    """What its changes do not show, such as a reference that could not be paired."""

    def drop_repeats(self, reported: Sequence[Change]) -> None:
        """Drops the rises that have been reported already."""
        kept = [
            change
            for change in self.changes
            if not any(_repeats(change, old, self.min_change) for old in reported)
        ]
        if len(kept) < len(self.changes):
            self.remarks.append(Verdict(REGRESSED, REPORTED_BEFORE))
            self.changes = kept


def changes_in(reviews: Iterable[Review]) -> list[Change]:
    return [change for review in reviews for change in review.changes]


def _repeats(new: Change, old: Change, min_change: float) -> bool:
    """Says whether `new` shows the harm that `old` reported, and none that is clearly greater."""
    if (new.is_overall, new.domain) != (old.is_overall, old.domain):
        return False
    if new.against == "baseline" and not _have_one_baseline(new, old):
        return False
    rise = (new.ppl_ratio.value or math.inf) - 1
    drop = -(new.acc_delta.value or 0)
    further_rise = (new.ppl_ratio.low or 0) / (old.ppl_ratio.high or math.inf) - 1
    further_drop = (old.acc_delta.low or 0) - (new.acc_delta.high or 0)
    return max(rise, drop) > min_change >= max(further_rise, further_drop)


def _have_one_baseline(new: Change, old: Change) -> bool:
    """If one result has two ratios against a name, that name has passed to other weights."""
    ratios = (one.ppl_ratio.value or math.inf for one in (new, old))
    is_renewed = new.evaluation_id == old.evaluation_id and not math.isclose(*ratios, rel_tol=1e-6)
    return new.reference == old.reference and not is_renewed
