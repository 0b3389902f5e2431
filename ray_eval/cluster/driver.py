"""One job's steps on a cluster: prepare, plan, score, commit, reduce."""

from dataclasses import dataclass, field

from ray_eval import shards
from ray_eval.assignment import Assignment, discard_leftovers, holds_all, temperatures_in
from ray_eval.choosing import Versions
from ray_eval.cluster import preparing
from ray_eval.cluster.baselines import add_baselines
from ray_eval.cluster.context import Context
from ray_eval.cluster.crews import Task
from ray_eval.cluster.scheduler import Scheduler
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.errors import BrokenModel
from ray_eval.evaluation import Evaluation
from ray_eval.gating.pairs import Pair
from ray_eval.job import temperatures_of
from ray_eval.store.store import Row


@dataclass
class Driver:
    context: Context
    evaluations: list[Evaluation]
    """Equal ones under different names have one id."""
    stored: dict[str, Row]
    """By id, the results that were there when the job began."""
    versions: dict[str, Versions]
    failures: dict[str, str] = field(default_factory=dict)
    scored: set[str] = field(default_factory=set)

    def prepare_and_plan(self, rescore: bool) -> list[Task]:
        """What is left to do. All tokenizing is over before a worker takes a GPU."""
        lacking = self._lacking(rescore)
        tokenizers, self.failures = preparing.load_tokenizers([*lacking.values()], self.context)
        corpora = preparing.tokenize_corpora([*lacking.values()], tokenizers, self.context)
        work = []
        for key, corpus in corpora.items():
            try:
                preparing.check_vocabulary(lacking[key], corpus)
                work.append((lacking[key], self._assign(lacking[key], corpus)))
            except BrokenModel as error:
                if len({e.checkpoint.name for e in self.evaluations}) == 1:
                    raise
                self.failures[key] = str(error)
        return self._plan(work)

    def score_and_reduce(self, tasks: list[Task]) -> None:
        for result in self.stored.values():
            discard_leftovers(self.context.store, result)
        progress = self.context.progress
        total, left = sum(t.plan.targets for t in tasks), sum(t.tokens_left for t in tasks)
        reused = len(self.stored.keys() - {t.evaluation.id for t in tasks} - self.failures.keys())
        outlook = [f"{reused} evaluation(s) already stored"] if reused else []
        outlook += [f"resuming after {total - left:,} tokens"] if left < total else []
        outlook += [f"{left:,} tokens to score" if left else "nothing to score"]
        progress.note("; ".join(outlook).capitalize() + ".")

        progress.begin(total, total - left)
        self.scored = {task.evaluation.id for task in tasks}
        self._schedule(tasks)
        progress.summarize()
        if self.context.job.baselines:
            add_baselines(self.finished(), self.context)

    def finished(self) -> list[Evaluation]:
        return [e for e in self.evaluations if e.id not in self.failures]

    def compared(self) -> list[Pair]:
        return []

    def bytes_to_store(self, tasks: list[Task]) -> dict[str, int]:
        """By evaluation id, what it will keep beside its tables."""
        return {}

    def reasons(self) -> dict[str, str]:
        """By id, why each evaluation that has not finished has not."""
        unfinished = {e.id for e in self.evaluations} - {e.id for e in self.finished()}
        return {key: self.failures.get(key, "its reference failed") for key in unfinished}

    def list_failures(self) -> str:
        failed = (e for e in self.evaluations if e.id in self.failures)
        return "\n".join(f"{e} failed: {self.failures[e.id]}" for e in failed)

    def _lacking(self, rescore: bool) -> dict[str, Evaluation]:
        return {e.id: e for e in self.evaluations if rescore or not self._is_complete(e)}

    def _plan(self, work: list[tuple[Evaluation, Assignment]]) -> list[Task]:
        plans = preparing.plan_shards(work, self.context)
        return [
            Task(evaluation, assignment, plan, assignment.left(self.context.store, plan))
            for (evaluation, assignment), plan in zip(work, plans, strict=True)
        ]

    def _schedule(self, tasks: list[Task]) -> None:
        Scheduler(self.context).run(tasks)
        self.failures |= {task.assignment.key: task.error for task in tasks if task.error}

    def _is_complete(self, evaluation: Evaluation) -> bool:
        job = self.context.job
        return holds_all(self.stored.get(evaluation.id), job.keep_tokens, temperatures_of(job))

    def _assign(self, evaluation: Evaluation, corpus: TokenizedCorpus) -> Assignment:
        flops = evaluation.checkpoint.flops_per_token(evaluation.windowing.size)
        job, stored = self.context.job, self.stored.get(evaluation.id, {})
        temperatures = {*temperatures_of(job), *temperatures_in(stored)}
        return Assignment(
            evaluation.id,
            corpus,
            evaluation.windowing,
            shards.shard_tokens(flops, self.context.resources.device),
            self.versions[evaluation.engine],
            # Outputs that are stored must stay true to the sums that replace theirs.
            keep_tokens=job.keep_tokens or bool(stored.get("has_tokens")),
            replaces=stored.get("created_at"),
            temperatures=() if job.gate else tuple(sorted(temperatures)),
        )
