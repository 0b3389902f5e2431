"""A gate's steps on a cluster: references first, and candidates once those are stored."""

from dataclasses import dataclass, replace

from ray_eval.assignment import Assignment, discard_leftovers
from ray_eval.cluster import preparing
from ray_eval.cluster.crews import Task
from ray_eval.cluster.driver import Driver
from ray_eval.evaluation import Evaluation
from ray_eval.gating import assignments
from ray_eval.gating.assignments import Candidate, Reference
from ray_eval.gating.pairs import Pair, check_tokens


@dataclass(kw_only=True)
class GateDriver(Driver):
    pairs: list[Pair]

    def prepare_and_plan(self, rescore: bool) -> list[Task]:
        store, lacking = self.context.store, self._lacking(rescore)
        compared = {pair.id: store.comparison(pair.id) for pair in self.pairs}
        pairs = {
            pair.id: pair
            for pair in reversed(self.pairs)
            if not compared[pair.id] or lacking.keys() & {pair.reference.id, pair.candidate.id}
        }
        for row in filter(None, compared.values()):
            discard_leftovers(store, row)
        involved = [e for pair in pairs.values() for e in (pair.reference, pair.candidate)]
        tokenizers, self.failures = preparing.load_tokenizers(involved, self.context)
        corpora = preparing.tokenize_corpora(involved, tokenizers, self.context)

        def assign(evaluation: Evaluation) -> Assignment:
            preparing.check_vocabulary(evaluation, corpora[evaluation.id])
            plain = self._assign(evaluation, corpora[evaluation.id])
            return plain if evaluation.id in lacking else replace(plain, replaces=None)

        references: dict[str, tuple[Evaluation, Reference]] = {}
        candidates: list[tuple[Evaluation, Candidate]] = []
        for pair in reversed(pairs.values()):
            if self._cause(pair):
                continue
            check_tokens(pair, tokenizers, corpora)
            reference = self._as_reference(pair.reference, assign(pair.reference))
            references[pair.reference.id] = pair.reference, reference
            candidate = Candidate(
                **vars(replace(assign(pair.candidate), shard_tokens=reference.shard_tokens)),
                reference=reference,
                tokenizer=tokenizers[pair.reference.id],
                record=pair.record(),
                replaces_comparison=(compared[pair.id] or {}).get("created_at"),
            )
            candidates.append((pair.candidate, candidate))
        for _, reference in references.values() if rescore else ():
            reference.start_afresh(store, [str(c.replaces_comparison) for _, c in candidates])
        tasks = self._plan([*references.values(), *candidates])
        return [t for t in tasks if t.left or t.evaluation.id in lacking or _is_candidate(t)]

    def _schedule(self, tasks: list[Task]) -> None:
        super()._schedule([task for task in tasks if not _is_candidate(task)])
        ready = []
        for task in tasks:
            if isinstance(task.assignment, Candidate):
                if task.assignment.reference.key in self.failures:
                    self.context.progress.advance_total(-task.tokens_left)
                else:
                    ready.append(task)
        super()._schedule(ready)

    def finished(self) -> list[Evaluation]:
        return [e for e in super().finished() if self.context.store.result(e.id)]

    def compared(self) -> list[Pair]:
        return [pair for pair in self.pairs if not self._cause(pair)]

    def bytes_to_store(self, tasks: list[Task]) -> dict[str, int]:
        sizes, heads = {}, set()
        for task in tasks:
            if isinstance(reference := task.assignment, Reference):
                rows = task.tokens_left
                if not (reference.home in heads or self.context.store.holds(reference.head_file)):
                    rows += task.evaluation.checkpoint.vocabulary or 0
                heads.add(reference.home)
                sizes[reference.key] = rows * assignments.state_bytes(task.evaluation)
        return sizes

    def list_failures(self) -> str:
        return "\n".join(dict.fromkeys(filter(None, map(self._cause, self.pairs))))

    def _cause(self, pair: Pair) -> str | None:
        """Why it has no comparison."""
        parts = pair.reference, pair.candidate, pair
        return next(
            (f"{p} failed: {self.failures[p.id]}" for p in parts if p.id in self.failures), None
        )

    def _as_reference(self, evaluation: Evaluation, plain: Assignment) -> Reference:
        most = assignments.MAX_STATE_BYTES // assignments.state_bytes(evaluation)
        return Reference(
            **vars(replace(plain, shard_tokens=min(plain.shard_tokens, most))),
            home=assignments.reference_home(evaluation, plain.versions),
        )


def _is_candidate(task: Task) -> bool:
    return isinstance(task.assignment, Candidate)
