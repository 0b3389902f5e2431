"""Says what a comparison speaks of, and what the luck of a training run does to it."""

import statistics
from collections.abc import Sequence

from ray_eval.analysis.compare import Compared, RunScore
from ray_eval.report.blocks import Table, quote, table
from ray_eval.report.formats import number, plural, score_text, short, some
from ray_eval.stats.intervals import exp
from ray_eval.stats.paired import ALPHA
from ray_eval.stats.runs import MOST_MORE_RUNS


def scope_of(compared: Compared) -> list[str]:
    """Returns the sentences that follow its verdict. scripts/seeds.js has those of checkpoints."""
    sentences = _of_runs(compared)
    if compared.is_one_model or compared.is_one_recipe:
        return sentences
    if not compared.is_of_recipes:
        scope = "It speaks of these two checkpoints, not of how they were trained."
        return [*sentences, scope, *_seed_noise(compared)]
    sides = (compared.reference, compared.reference_runs), (compared.candidate, compared.runs)
    (lone, own), (other, _) = sorted(sides, key=lambda side: len(side[1]))
    if len(own) == 1:
        sentences.append(
            f"{quote(lone)} has one run here, so this speaks of that checkpoint, and takes its "
            f"luck from the runs of {quote(other)}."
        )
        sentences += _seed_noise(compared)
    if compared.run_share is not None:
        share = round(100 * compared.run_share)
        documents = "questions" if compared.is_task else "documents"
        sentences.append(
            f"Of the noise, {share}% is from the runs and {100 - share}% from the {documents}."
        )
    if compared.deciding_p_value is not None and compared.deciding_p_value >= ALPHA:
        sentences.append(_needed(compared))
    return sentences


def names_of(runs: Sequence[str]) -> str:
    return some([quote(short(run)) for run in runs])


def runs_table(compared: Compared) -> Table:
    """Gives each recipe's mean, and how its runs differ."""

    def write(value: float | None) -> str:
        return score_text(value, compared.is_task and not compared.suite)

    def row(name: str, step: int | None, runs: Sequence[RunScore]) -> list[str]:
        scores = [run.score for run in runs if run.score is not None]
        spread = statistics.stdev(scores) if len(scores) > 1 else None
        figures = [statistics.fmean(scores), spread, min(scores), max(scores)] if scores else []
        return [name, "–" if step is None else f"{step:,}", str(len(runs)), *map(write, figures)]

    title = "score" if compared.suite else "accuracy"
    headers = ["recipe", "step", "runs", title if compared.is_task else "bits/byte"]
    rows = [
        row(compared.reference, compared.reference_step, compared.reference_runs),
        row(compared.candidate, compared.step, compared.runs),
    ]
    return table([*headers, "SD of runs", "lowest", "highest"], rows)


def _of_runs(compared: Compared) -> list[str]:
    """Says which steps and runs the verdict leaves out."""
    sentences = []
    steps = compared.reference_step, compared.step
    if compared.is_of_recipes and None not in steps and steps[0] != steps[1]:
        sentences.append(f"They are at different steps: {steps[1]:,} against {steps[0]:,}.")
    if compared.later_step:
        behind = names_of(compared.runs_behind)
        sentences.append(
            f"Other runs reach step {compared.later_step:,}, but not {behind}. "
            f"To compare there, give --step {compared.later_step}."
        )
    if compared.runs_left_out:
        sentences.append(
            f"This leaves out {names_of(compared.runs_left_out)}, for having no result here. A run "
            "that diverged would count against its recipe."
        )
    return sentences


def _seed_noise(compared: Compared) -> list[str]:
    if compared.seed_noise is None:
        return []
    if compared.deciding_measure == "ppl_ratio":
        noise = f"a ratio of {number(exp(compared.seed_noise), 4)}"
    elif not compared.is_task:
        noise = f"{number(compared.seed_noise, 5)} bits per byte"
    elif compared.suite:
        noise = number(compared.seed_noise, 4)
    else:
        noise = f"{number(100 * compared.seed_noise, 2)} points"
    side = "within" if compared.is_within_seed_noise else "beyond"
    return [f"The difference is {side} the seed noise, which is up to {noise}."]


def _needed(compared: Compared) -> str:
    noun = "question" if compared.is_task else "document"
    runs = f"{plural(compared.runs_needed or 0, 'more run')} of each"
    documents = plural(compared.documents_needed or 0, f"more {noun}")
    opening = "If the difference holds, about"
    if compared.needs_both:
        return f"{opening} {runs} and {documents} together would decide it."
    if compared.runs_needed and compared.documents_needed:
        return f"{opening} {runs}, or {documents}, would decide it."
    if compared.runs_needed:
        return f"{opening} {runs} would decide it. More {noun}s alone would not."
    if compared.documents_needed:
        return f"{opening} {documents} would decide it. More runs alone would not."
    return f"Even {MOST_MORE_RUNS} more runs of each would not decide so small a difference."
