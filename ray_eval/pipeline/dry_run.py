"""What a job would score, and what that would cost: the first step of the loop, as rows."""

from collections import Counter, defaultdict
from dataclasses import replace

from ray_eval.core.errors import EvaluationError
from ray_eval.core.progress import Progress
from ray_eval.measures.divergence.measure import kept_for
from ray_eval.pipeline.costs import Costs
from ray_eval.pipeline.previews import previews
from ray_eval.pipeline.starting import explain_no_reuse, resolving, started
from ray_eval.spec.job import Job
from ray_eval.steps.assignment import Task
from ray_eval.steps.context import Context
from ray_eval.steps.cutting import plans_of
from ray_eval.steps.engine_choice import choose_engines
from ray_eval.steps.evaluation import Evaluation, distinct
from ray_eval.steps.outcomes import outcomes_of
from ray_eval.steps.plan import Pass, Wanted, plan, tasks_of
from ray_eval.steps.targets import Target, targets_of
from ray_eval.store.columns import Row
from ray_eval.store.references import CHECKSUM_BYTES, StoredHead

_DESCRIBED = (
    *("evaluation_id", "model", "corpus", "protocol", "context", "stride", "max_windows"),
    *("max_documents", "corpus_fingerprint", "engine", "dtype", "flops_per_token"),
)
_COUNTED = ("tokens_to_score", "bytes_to_store", "tokens_fed", "tokens_at_least")

Work = dict[str, Counter[str]]
"""The counted columns, by evaluation id."""


def dry_run(job: Job, *, verbose: bool = False) -> list[Row]:
    """Returns a row for each evaluation. It tokenizes, for `run` to reuse, and loads no weights."""
    with (
        Progress() as progress,
        resolving(job, progress, is_dry=True) as resolved,
        started(job, resolved, progress, False, verbose, scores=False) as context,
    ):
        evaluations = choose_engines(resolved.evaluations, context)
        explain_no_reuse(evaluations, context)
        targets, failures = targets_of(evaluations, context)
        if failures:
            raise EvaluationError("\n".join(outcomes_of(evaluations, failures, context).messages))
        work = _work({target: target.first_round(context) for target in targets}, context)
        if job.gate and kept_for(job).tops:
            progress.note(
                f"Each server also generates up to {job.gate.max_generated_tokens:,} tokens a "
                "corpus, which the reference scores with their prompts. That is not counted here."
            )
        sizes = _sizes(targets, context)
        costs = Costs(context)
        shown = previews(evaluations, context)
        rows = []
        for evaluation in distinct(evaluations):
            # Under a second name it is not scored again.
            row = _row(evaluation, work.pop(evaluation.id, Counter()), sizes, context)
            row |= costs.of(evaluation, row["tokens_fed"])
            rows.append(row | {"preview": shown.get(evaluation.id)})
        return rows


def _work(wanted: Wanted, context: Context) -> Work:
    """Counts the first round, and all that a sample would add if it went on to the end."""
    work: Work = defaultdict(Counter)
    heads: set[StoredHead] = set()
    first = _passes(wanted, context)
    for pass_, task in tasks_of(first, context).items():
        fed = sum(shard.fed for shard in task.left)
        work[pass_.evaluation.id].update(
            tokens_at_least=task.tokens_left,
            tokens_to_score=task.tokens_left,
            tokens_fed=fed,
            bytes_to_store=_bytes_to_store(task, heads),
        )

    samples = {t: replace(round_, sampling=None) for t, round_ in wanted.items() if round_.sampling}
    references = {target.pair.reference.id for target in samples if target.pair}
    counted = {pass_.id: pass_ for pass_ in first}
    for pass_ in _passes(samples, context):
        tokens, fed = _extent(pass_, context)
        first_tokens, first_fed = _extent(counted.get(pass_.id), context)
        more = tokens - first_tokens
        each = kept_for(context.job).token_bytes(pass_.evaluation.state_bytes)
        work[pass_.evaluation.id].update(
            tokens_to_score=more,
            tokens_fed=fed - first_fed,
            bytes_to_store=more * each if pass_.id in references else 0,
        )
    return work


def _passes(wanted: Wanted, context: Context) -> list[Pass]:
    return [pass_ for stage in plan(wanted, context) for pass_ in stage.passes]


def _extent(pass_: Pass | None, context: Context) -> tuple[int, int]:
    """Returns the tokens that it scores, and those that it feeds."""
    if pass_ is None:
        return 0, 0
    if pass_.documents is not None:
        return int(pass_.documents["tokens"].sum()), int(pass_.documents["tokens_fed"].sum())
    left = [shard for task in tasks_of([pass_], context).values() for shard in task.left]
    return sum(shard.targets for shard in left), sum(shard.fed for shard in left)


def _bytes_to_store(task: Task, heads: set[StoredHead]) -> int:
    """Counts a reference's states, and its head unless that is stored or among `heads`."""
    states = task.assignment.states
    if not states:
        return 0
    state_bytes = task.evaluation.state_bytes
    size = task.tokens_left * states.kept.token_bytes(state_bytes)
    if states.head not in heads and states.kept.lacks(states.head):
        size += state_bytes * (task.evaluation.checkpoint.vocabulary or 0)
    heads.add(states.head)
    windows = sum(shard.stop - shard.start for shard in task.left)
    return size + windows * CHECKSUM_BYTES


def _sizes(targets: list[Target], context: Context) -> dict[str, tuple[int, int]]:
    """Returns the windows and tokens of each target's whole corpus, by evaluation id."""
    assignments = [target.assign(target.corpus, context) for target in targets]
    plans = plans_of(
        [(one.corpus, one.windowing, one.shard_tokens) for one in assignments], context
    )
    ids = [target.evaluation.id for target in targets]
    return {key: (whole.windows, whole.targets) for key, whole in zip(ids, plans, strict=True)}


def _row(
    evaluation: Evaluation, work: Counter[str], sizes: dict[str, tuple[int, int]], context: Context
) -> Row:
    stored = context.stored.result(evaluation)
    windows, tokens = (stored.windows, stored.tokens) if stored else (0, 0)
    windows, tokens = sizes.get(evaluation.id, (windows, tokens))
    record = evaluation.record()
    row = {name: record[name] for name in _DESCRIBED} | {"windows": windows, "tokens": tokens}
    return row | {name: work[name] for name in _COUNTED}
