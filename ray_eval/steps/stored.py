"""What the store held when the job began, and so what the job lacks."""

from collections.abc import Sequence

from ray_eval.measures.base import Measure
from ray_eval.measures.catalog import measures_for
from ray_eval.spec.job import Job, evaluations_per_model
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.pairs import Pair, in_gate, pairs_of
from ray_eval.store.schemas import OF_EVERY_COMPARISON
from ray_eval.store.shards import discard_leftovers
from ray_eval.store.store import Row, Store


class Stored:
    """Each row is read once. All that a job will replace is asked about before it scores."""

    def __init__(self, job: Job, store: Store, rescore: bool) -> None:
        self._job, self._store, self.rescore = job, store, rescore
        self._asked = measures_for(job, {})
        self._results: dict[str, Row] = {}
        self._incomplete: set[str] = set()
        self._comparisons: dict[str, Row] = {}

    def result(self, evaluation: Evaluation) -> Row:
        """Empty if there is none."""
        if evaluation.id not in self._results:
            self._results[evaluation.id] = result = self._store.result(evaluation.id) or {}
            if result and not self._store.has_tables_of(result):
                self._incomplete.add(evaluation.id)
        return self._results[evaluation.id]

    def answering(self, settled: list[Evaluation]) -> list[Evaluation]:
        """A whole result that is stored takes the place of a sample of it."""
        if not any(e.sampling for e in settled):
            return settled
        wholes, gate = [e.whole for e in settled], self._job.gate
        if not gate:
            lacking = {e.id for e in self.lacking(wholes)}
            return [e if e.whole.id in lacking else e.whole for e in settled]
        lacking = {pair.reference.id for pair in self.lacking_pairs(wholes)}
        each = evaluations_per_model(self._job)
        return [
            in_gate(e, gate, wholes[n % each] if n >= each else None)
            if wholes[n % each].id in lacking
            else e.whole
            for n, e in enumerate(settled)
        ]

    def comparison(self, pair: Pair) -> Row:
        if pair.id not in self._comparisons:
            self._comparisons[pair.id] = row = self._store.comparison(pair.id) or {}
            if row and not all(
                self._store.has_table(name, pair.id) for name in OF_EVERY_COMPARISON
            ):
                self._incomplete.add(pair.id)
        return self._comparisons[pair.id]

    def measures(self, evaluation: Evaluation) -> tuple[Measure, ...]:
        """Those that need the model. A result that is replaced keeps all that it had."""
        asked = tuple(measure for measure in self._asked if measure.needs_model)
        return self.all_measures(evaluation) if self.lacks(evaluation) else asked

    def all_measures(self, evaluation: Evaluation) -> tuple[Measure, ...]:
        """Those with which it is scored if its result has to be replaced."""
        known = evaluation.record() if evaluation.is_task else {}
        found = measures_for(self._job, known | self.result(evaluation))
        return tuple(measure for measure in found if measure.needs_model)

    def lacks(self, evaluation: Evaluation) -> bool:
        result = self.result(evaluation)
        is_whole = result and all(m.is_in(result) for m in self._asked)
        is_sound = not result.get("withdrawn") and evaluation.id not in self._incomplete
        return self.rescore or not (is_whole and is_sound)

    def unchecked(self, evaluations: Sequence[Evaluation]) -> list[Evaluation]:
        """One for each id whose result is of format 1."""
        return [e for e in self._read(evaluations) if self.result(e).get("bytes_lost", 0) is None]

    def lacking(self, evaluations: Sequence[Evaluation]) -> list[Evaluation]:
        """One for each id."""
        return list(filter(self.lacks, self._read(evaluations)))

    def lacking_pairs(self, evaluations: Sequence[Evaluation]) -> list[Pair]:
        """One for each id, under the names that come first."""
        lacking, first = {e.id for e in self.lacking(evaluations)}, dict[str, Pair]()
        for pair in pairs_of(self._job, evaluations):
            first.setdefault(pair.id, pair)
        return [
            pair
            for pair in first.values()
            if not self.comparison(pair)
            or pair.id in self._incomplete
            or lacking & {pair.reference.id, pair.candidate.id}
        ]

    def to_score(self, evaluations: Sequence[Evaluation]) -> list[Evaluation]:
        """Of all the job's, those whose model has work to do."""
        if not self._job.gate:
            return self.lacking(evaluations)
        pairs = self.lacking_pairs(evaluations)
        return list({e.id: e for pair in pairs for e in (pair.reference, pair.candidate)}.values())

    def lacking_of_text(self, evaluation: Evaluation) -> list[Measure]:
        """The measures that need no model, and that it has yet to get."""
        wanted = (m for m in self._asked if not m.needs_model)
        is_new = self.lacks(evaluation)
        return [m for m in wanted if is_new or not m.is_concluded(self._store, evaluation.id)]

    def forget_comparisons(self) -> None:
        self._comparisons.clear()

    def discard_leftovers(self) -> None:
        def discard(result: Row) -> None:
            labels = [m.label for m in measures_for(self._job, result) if m.label]
            discard_leftovers(self._store, result["evaluation_id"], labels)

        self._store.each(discard, filter(None, self._results.values()))
        for key in (key for key, comparison in self._comparisons.items() if comparison):
            discard_leftovers(self._store, key)

    def _read(self, evaluations: Sequence[Evaluation]) -> list[Evaluation]:
        """Reads their results side by side, and gives one evaluation for each id."""
        by_id = list({e.id: e for e in evaluations}.values())
        self._store.each(self.result, [e for e in by_id if e.id not in self._results])
        return by_id
