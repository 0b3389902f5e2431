"""One job's steps on a cluster: prepare, plan, score, commit, reduce."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ray_eval import shards
from ray_eval.choosing import Versions
from ray_eval.cluster import preparing, session, survey
from ray_eval.cluster.context import Context
from ray_eval.cluster.crews import Task
from ray_eval.cluster.resources import Resources
from ray_eval.cluster.scheduler import Scheduler
from ray_eval.cluster.visibility import visible_everywhere
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.evaluation import Evaluation, distinct
from ray_eval.job import Job
from ray_eval.progress import Progress
from ray_eval.scoring import Assignment, discard_leftovers
from ray_eval.store.store import Row, Store


@dataclass
class Driver:
    context: Context
    evaluations: list[Evaluation]
    """Equal ones under different names have one id."""
    stored: dict[str, Row]
    """By id, the results that were there when the job began."""
    versions: dict[str, Versions]
    failures: dict[str, str] = field(default_factory=dict)

    def prepare_and_plan(self, rescore: bool) -> list[Task]:
        """What is left to do. All tokenizing is over before a worker takes a GPU."""
        lacking = {e.id: e for e in self.evaluations if rescore or not self._is_complete(e)}
        corpora, self.failures = preparing.tokenize_corpora(list(lacking.values()), self.context)
        self.context.progress.status("Planning")
        work = [
            (lacking[key], self._assign(lacking[key], tokens)) for key, tokens in corpora.items()
        ]
        plans = preparing.plan_shards(work, self.context)

        tasks = []
        for (evaluation, assignment), plan in zip(work, plans, strict=True):
            committed = self.context.store.committed(assignment.folder)
            left = {shard for shard in plan.shards if shard.name not in committed}
            tasks.append(Task(evaluation, assignment, plan, left))
        return tasks

    def score_and_reduce(self, tasks: list[Task]) -> None:
        for result in self.stored.values():
            discard_leftovers(self.context.store, result)
        progress = self.context.progress
        total, left = sum(t.plan.targets for t in tasks), sum(t.tokens_left for t in tasks)
        reused = len({e.id for e in self.evaluations}) - len(tasks) - len(self.failures)
        outlook = [f"{reused} evaluation(s) already stored"] if reused else []
        outlook += [f"resuming after {total - left:,} tokens"] if left < total else []
        outlook += [f"{left:,} tokens to score" if left else "nothing to score"]
        progress.note("; ".join(outlook).capitalize() + ".")

        progress.begin(total, total - left)
        Scheduler(self.context).run(tasks)
        progress.summarize()
        self.failures |= {task.evaluation.id: task.error for task in tasks if task.error}

    def list_failures(self) -> str:
        failed = (e for e in self.evaluations if e.id in self.failures)
        return "\n".join(f"{e} failed: {self.failures[e.id]}" for e in failed)

    def _has_tokens(self, evaluation: Evaluation) -> bool:
        return bool(self.stored.get(evaluation.id, {}).get("has_tokens"))

    def _is_complete(self, evaluation: Evaluation) -> bool:
        return (
            self._has_tokens(evaluation)
            if self.context.job.keep_tokens
            else evaluation.id in self.stored
        )

    def _assign(self, evaluation: Evaluation, corpus: TokenizedCorpus) -> Assignment:
        flops = evaluation.checkpoint.flops_per_token(evaluation.windowing.size)
        return Assignment(
            evaluation.id,
            corpus,
            evaluation.windowing,
            shards.shard_tokens(flops, self.context.resources.device),
            self.versions[evaluation.engine],
            # Tokens that are stored must stay true to the sums that replace theirs.
            keep_tokens=self.context.job.keep_tokens or self._has_tokens(evaluation),
            replaces=self.stored.get(evaluation.id, {}).get("created_at"),
        )


@contextmanager
def start_driver(
    job: Job, evaluations: list[Evaluation], store: Store, progress: Progress, verbose: bool
) -> Iterator[Driver]:
    progress.status("Connecting to Ray" if job.address else "Starting Ray")
    with session.connected(job.address, verbose):
        resources = Resources(job, progress)
        with visible_everywhere(resources, store, evaluations) as landmarks:
            context = Context(job, store, resources, landmarks, progress)
            settled, versions = survey.settle(evaluations, context)
            settled = distinct(settled)
            stored = {key: row for key in {e.id for e in settled} if (row := store.result(key))}
            yield Driver(context, settled, stored, versions)
