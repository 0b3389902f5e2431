"""Says what a reader should know before trusting a result."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ray_eval.analysis.pairable import unlike_settings
from ray_eval.spec.job import Job, settings_of
from ray_eval.store.identity import slot_of
from ray_eval.store.records import Result

FEW_DOCUMENTS = 0.25
FAR_WORSE = 10  # times the perplexity of a uniform guess


def warnings_about(results: Iterable[Result], asked: set[int]) -> list[str]:
    """Returns each warning once. `asked` has the contexts that the job gave."""
    warnings = [
        f"Warning: {result.corpus} ({result.protocol}): {warning}"
        for result in results
        for warning in _warnings(result, asked)
    ]
    return list(dict.fromkeys(warnings))


def contexts_asked(job: Job) -> set[int]:
    settings = (one for protocol in job.protocols for one in settings_of(protocol))
    return {one.context for one in settings if one.context}


def doubts_about(result: Result) -> Iterator[str]:
    """Yields what speaks against one model's figures."""
    if result.withdrawn:
        yield f"this result is withdrawn, since {result.withdrawn}."
    if result.bytes_lost:
        effect = "are left out" if result.is_withheld else "flatter it"
        yield (
            f"its tokenizer drops or does not know {result.bytes_lost:,} bytes of the text, so "
            f"measures by the byte, character and word {effect}."
        )
    if result.bytes_changed:
        yield (
            f"its tokenizer's normalizer changes {result.bytes_changed:,} bytes before the model "
            "sees them."
        )
    if result.vocabulary and result.mean_loss > math.log(FAR_WORSE * result.vocabulary):
        cause = "another model's tokenizer among its files, damaged weights, or too narrow a dtype"
        if result.tokenizer != result.model_source:
            cause = f"that {result.tokenizer} is not its tokenizer"
        yield (
            f"it does far worse than guessing among {result.vocabulary:,} tokens. The likely "
            f"cause is {cause}."
        )


def outdated_notes(results: Iterable[Result]) -> list[str]:
    """Explains the mark `outdated`, once for each reason."""
    reasons = dict.fromkeys(result.outdated for result in results if result.outdated)
    return [f"Some results are outdated: {why}. Run their job again." for why in reasons]


def warnings_about_names(results: Sequence[Result]) -> Iterator[str]:
    """Warns of names, contexts, series and steps that make a job compare too much or too little."""
    for (model, corpus, *_), count in Counter(map(slot_of, results)).items():
        if count > 1:
            yield (
                f"{count} results of the job are called {model} on {corpus}, and leaderboards "
                "show only one. Give each model and corpus a 'name' of its own."
            )

    first_by_text: dict[object, Result] = {}
    for result in results:
        if result.is_default_context:
            first = first_by_text.setdefault((result.corpus_fingerprint, result.protocol), result)
            if first.context != result.context and unlike_settings(first, result):
                yield (
                    f"Under {result.protocol}, contexts of {first.context} and {result.context} "
                    f"score different parts of {result.corpus}, so their models are not compared. "
                    f"Give --context {min(first.context, result.context)}."
                )

    models_at: dict[str, dict[int, set[str]]] = defaultdict(dict)  # by series and step
    for result in results:
        if result.series and result.step is not None:
            models_at[result.series].setdefault(result.step, set()).add(result.model)
    for series, by_step in models_at.items():
        crowded = [sorted(models) for models in by_step.values() if len(models) > 1]
        if crowded:
            yield (
                f"{crowded[-1][0]} and {crowded[-1][1]} have the same step in the series {series}. "
                "If they belong to two runs, give each its own entry and 'series'."
            )
    for result in results:
        if result.step is None and result.series in models_at:
            yield f"{result.model} has no step in the series {result.series}. Give it a 'step'."

    runs_of: dict[str, set[str]] = defaultdict(set)
    for result in results:
        if result.recipe:
            runs_of[result.recipe].add(result.run)
    for recipe, (run, *others) in runs_of.items():
        if not others and run.rpartition("/")[2] == "*" and len(models_at.get(run, ())) > 1:
            yield (
                f"The recipe {recipe} has one run, whose folders {run} are read as steps. If they "
                "are seeds, name them as in seed42."
            )

    steps_by_prefix: dict[str, list[set[int]]] = defaultdict(list)
    for series, by_step in models_at.items():
        if "*" in series:
            steps_by_prefix[series.partition("*")[0]].append(set(by_step))
    for prefix, steps in steps_by_prefix.items():
        each_has_one_step = all(len(of_series) == 1 for of_series in steps)
        if len(steps) > 2 and each_has_one_step and len(set().union(*steps)) > 1:
            yield (
                f"The checkpoints {prefix}… are not compared with each other, since their names "
                "differ in more than the step. If they are one run, give them a 'series'."
            )


def _warnings(result: Result, asked: set[int]) -> Iterator[str]:
    if result.answers.questions_truncated:
        yield (
            f"{result.answers.questions_truncated:,} question(s) are cut at the front, to a "
            f"context of {result.context}."
        )
    if result.full_context_share < FEW_DOCUMENTS and not result.is_task and result.context in asked:
        yield (
            f"few documents ({result.full_context_share:.0%}) are long enough to fill the context "
            f"of {result.context} tokens, so the result says little about that context."
        )
    if result.documents_broken:
        yield f"{result.documents_broken:,} broken record(s) were skipped."
    if "exclude_ids" in (result.corpus_options or "") and not result.documents_excluded:
        yield "none of the ids to leave out is in it. Check them against the id field."
    for doubt in doubts_about(result):
        yield f"{result.model}: {doubt}"
    if result.nll_se is None and result.emitted.emitted_loss.low is None:
        yield "there is too little text for an interval."
