"""What the store held when the job began, and so what is missing."""

from collections.abc import Sequence
from dataclasses import replace

from ray_eval.measures.base import Measure
from ray_eval.measures.catalog import measures_for
from ray_eval.measures.choices import Choices
from ray_eval.measures.metrics import RollingMetrics
from ray_eval.spec.job import Job
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.pairs import Pair, in_gate, pairs_of, references_of, with_shared_tokenizers
from ray_eval.store.records import Comparison, Result
from ray_eval.store.schemas import OF_EVERY_COMPARISON
from ray_eval.store.shards import discard_leftovers
from ray_eval.store.store import Store


class Stored:
    """Reads each row once. All that a job will replace is asked about before it scores."""

    def __init__(self, job: Job, store: Store, rescore: bool) -> None:
        self.rescore = rescore
        self._job = job
        self._store = store
        self._asked = measures_for(job)
        self._results: dict[str, Result | None] = {}
        self._comparisons: dict[str, Comparison | None] = {}
        self._complete: set[str] = set()
        """The ids of those that have all the tables and measures that the job needs."""

    def result(self, evaluation: Evaluation) -> Result | None:
        key = evaluation.id
        if key not in self._results:
            result = self._store.result(key)
            if result and self._has_everything(result):
                self._complete.add(key)
            self._results[key] = result
        return self._results[key]

    def comparison(self, pair: Pair) -> Comparison | None:
        key = pair.id
        if key not in self._comparisons:
            comparison = self._store.comparison(key)
            if comparison and all(self._store.has_table(name, key) for name in OF_EVERY_COMPARISON):
                self._complete.add(key)
            self._comparisons[key] = comparison
        return self._comparisons[key]

    def answering(self, asked: list[Evaluation]) -> list[Evaluation]:
        """Returns the evaluations whose results will answer these, under their final ids.

        A full result that is stored takes the place of a sample of it.
        """
        asked = with_shared_tokenizers(self._job, asked)
        wholes = self._store.each(self._current, [one.whole for one in asked])
        if not any(one.sampling for one in asked):
            return wholes
        # A gate samples all of a reference's candidates on a corpus, or none.
        unfinished = {pair.reference.id for pair in self.missing_pairs(wholes)}
        references = references_of(self._job, wholes)
        answering: list[Evaluation] = []
        for one, whole, reference in zip(asked, wholes, references, strict=True):
            if one.sampling and (self.is_missing(whole) or (reference or whole).id in unfinished):
                sampling = in_gate(one.sampling, self._job.gate, reference)
                sample = self._current(replace(whole, sampling=sampling))
                if reference:
                    pair = Pair(answering[wholes.index(reference)], sample)
                    if self._stopped_unguarded(pair):
                        sample = self._current(sample.successor)
                answering.append(sample)
            else:
                answering.append(whole)
        return answering

    def reopen(self, evaluation: Evaluation) -> None:
        """Counts its stored result as one to be replaced, as a sample that must grow is."""
        self._results[evaluation.id] = self._store.result(evaluation.id)
        self._complete.discard(evaluation.id)

    def is_complete(self, evaluation: Evaluation) -> bool:
        return self.result(evaluation) is not None and evaluation.id in self._complete

    def is_missing(self, evaluation: Evaluation) -> bool:
        return not self.is_complete(evaluation) or self.rescore

    def missing(self, evaluations: Sequence[Evaluation]) -> list[Evaluation]:
        """Returns one evaluation for each result that is missing."""
        by_id = {evaluation.id: evaluation for evaluation in evaluations}
        self._store.each(self.result, [by_id[key] for key in by_id.keys() - self._results])
        return [evaluation for evaluation in by_id.values() if self.is_missing(evaluation)]

    def missing_pairs(self, evaluations: Sequence[Evaluation]) -> list[Pair]:
        """Returns one pair for each comparison that is missing, under the names that come first."""
        missing: dict[str, Pair] = {}
        for pair in pairs_of(self._job, evaluations):
            self.comparison(pair)
            has_sides = not (self.is_missing(pair.reference) or self.is_missing(pair.candidate))
            if not (has_sides and pair.id in self._complete):
                missing.setdefault(pair.id, pair)
        return list(missing.values())

    def to_score(self, evaluations: Sequence[Evaluation]) -> list[Evaluation]:
        """Of all the job's evaluations, returns those whose model may have work to do."""
        pairs = self.missing_pairs(evaluations)
        sides = [side for pair in pairs for side in (pair.reference, pair.candidate)]
        return list({one.id: one for one in sides}.values()) or self.missing(evaluations)

    def measures(self, evaluation: Evaluation) -> tuple[Measure, ...]:
        """Returns the measures that need its model. A result that is replaced keeps all it had."""
        if not self.is_missing(evaluation):
            return tuple(measure for measure in self._asked if measure.needs_model)
        loss, *others = measures_for(self._job, self.result(evaluation))
        is_graded = evaluation.corpus.grader is not None
        if evaluation.is_task:
            shots = evaluation.corpus.given.shots or 0
            others.insert(0, Choices(evaluation.windowing.context, shots, is_graded))
        elif is_graded:
            others.append(RollingMetrics())
        return tuple(measure for measure in (loss, *others) if measure.needs_model)

    def missing_of_text(self, evaluation: Evaluation) -> list[Measure]:
        """Returns the measures that need no model, and that it has yet to get."""
        return [
            measure
            for measure in self._asked
            if not measure.needs_model
            and (
                self.is_missing(evaluation) or not measure.is_concluded(self._store, evaluation.id)
            )
        ]

    def discard_leftovers(self) -> None:
        """Deletes the shards of jobs that were killed just after they wrote a row."""

        def discard(result: Result) -> None:
            labels = [one.label for one in measures_for(self._job, result) if one.label]
            discard_leftovers(self._store, result.evaluation_id, labels)

        self._store.each(discard, filter(None, self._results.values()))
        for key, comparison in self._comparisons.items():
            if comparison:
                discard_leftovers(self._store, key)

    def _current(self, evaluation: Evaluation) -> Evaluation:
        """Passes over an outdated result, even one that has been forgotten since."""
        result = self.result(evaluation)
        is_succeeded = result.outdated if result else self.result(evaluation.successor)
        return self._current(evaluation.successor) if is_succeeded else evaluation

    def _stopped_unguarded(self, pair: Pair) -> bool:
        """Says whether its sample is from before format 3, whose passes could miss rare damage."""
        result = self.result(pair.candidate)
        if not result or not result.is_sample or (result.format or 0) >= 3:
            return False
        comparison = self.comparison(pair)
        return comparison is None or comparison.verdict != "fail"

    def _has_everything(self, result: Result) -> bool:
        has_measures = all(measure.is_in(result, self._store) for measure in self._asked)
        return has_measures and self._store.has_tables_of(result)
