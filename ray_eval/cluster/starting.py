"""Takes a job to a cluster, as far as the point where it is known what each evaluation is."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray_eval.cluster import session, survey
from ray_eval.cluster.context import Context
from ray_eval.cluster.driver import Driver
from ray_eval.cluster.gate_driver import GateDriver
from ray_eval.cluster.resources import Resources
from ray_eval.cluster.visibility import visible_everywhere
from ray_eval.evaluation import Evaluation, distinct
from ray_eval.gating.pairs import pairs_of
from ray_eval.job import Job
from ray_eval.progress import Progress
from ray_eval.store.store import Store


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
            results = store.each(store.result, {evaluation.id for evaluation in settled})
            stored = {row["evaluation_id"]: row for row in results if row}
            known = context, distinct(settled), stored, versions
            yield GateDriver(*known, pairs=pairs_of(job, settled)) if job.gate else Driver(*known)
