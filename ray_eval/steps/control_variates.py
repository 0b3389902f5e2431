"""Chooses the full results that serve a sample as control variates. See docs/sampling.md."""

from collections import defaultdict

import polars as pl

from ray_eval.steps.evaluation import Evaluation
from ray_eval.store.records import Result

MOST_CONTROLS = 3


class ControlVariates:
    def __init__(self, index: pl.DataFrame, samples: list[Evaluation]) -> None:
        is_on_their_text = pl.col("corpus").is_in([one.corpus.name for one in samples])
        is_on_their_text |= pl.col("corpus_fingerprint").is_in(
            [one.corpus.fingerprint for one in samples]
        )
        usable = index.filter(
            is_on_their_text,
            pl.col("join").is_in(["none", "eos"]),  # so that it has a loss for each document
            pl.col("max_windows").is_null(),
            pl.col("withdrawn").is_null(),
            share_scored=1,
        )
        self._by_fingerprint: dict[str, list[Result]] = defaultdict(list)
        self._by_name: dict[str, list[Result]] = defaultdict(list)
        for result in Result.from_frame(usable.reverse()):
            self._by_fingerprint[result.corpus_fingerprint].append(result)
            self._by_name[result.corpus].append(result)

    def of(self, sample: Evaluation, related: list[str | None]) -> tuple[str, ...]:
        """Returns their ids, the likeliest first. `related` has names or ids from the job."""
        corpus = sample.corpus
        cut = sample.windowing
        stored = sorted(
            self._by_fingerprint[corpus.fingerprint] or self._by_name[corpus.name],
            key=lambda result: (
                result.protocol != cut.protocol,
                result.context != cut.context,
                result.stride != cut.stride,
            ),
        )
        found = [_called(sample.whole.id, stored), _nearest_step(sample, stored)]
        found += [_called(name, stored) for name in [*related, sample.checkpoint.name]]
        ids = list(dict.fromkeys(result.evaluation_id for result in found if result))
        if ids or not stored:
            return tuple(ids[:MOST_CONTROLS])
        # Any two language models agree well on which documents are hard.
        flops = sample.checkpoint.flops_per_token(cut.size)
        return (min(stored, key=lambda result: result.flops_per_token != flops).evaluation_id,)


def _called(name: str | None, stored: list[Result]) -> Result | None:
    return next((one for one in stored if name in (one.model, one.evaluation_id)), None)


def _nearest_step(sample: Evaluation, stored: list[Result]) -> Result | None:
    given = sample.checkpoint.given
    series = [result for result in stored if result.series and result.series == given.series]
    return min(series, key=lambda result: abs((result.step or 0) - (given.step or 0)), default=None)
