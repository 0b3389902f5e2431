"""Compares the runs of two recipes, on a corpus or on a suite. See docs/recipes.md."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ray_eval.analysis.compare import (
    Compared,
    PairedMember,
    RunScore,
    compare_results,
    moved_most,
    notes_on,
    outdated_among,
    with_names_and_settings,
    without_byte_measures,
)
from ray_eval.analysis.recipes import Recipe, Side, seed_variances
from ray_eval.analysis.run_sums import RunSums, members_of
from ray_eval.core.fingerprints import digest
from ray_eval.stats.intervals import exp
from ray_eval.stats.paired import holm
from ray_eval.stats.runs import Contrast, pooled, seed_noise
from ray_eval.store.columns import Interval
from ray_eval.store.identity import scorer_of
from ray_eval.store.records import Flips, Paired, PairedAnswers, PairedDomain
from ray_eval.store.store import Store


def compare_runs(
    a: Side, b: Side, peers: Iterable[Recipe], store: Store, *, is_text_only: bool = False
) -> Compared:
    """The `peers` are recipes on the same text, which may show how far seeds move a score."""
    score = b.scores[-1]
    are_checkpoints = len(a.scores) == len(b.scores) == 1
    if are_checkpoints and not score.suite:
        compared = compare_results(a.scores[0].first, score.first, store, is_text_only=is_text_only)
        return _with_seed_noise(compared, a, b, peers)

    # A suite's score is of a chat's text alone.
    members = members_of(a.scores, b.scores, store, is_text_only or bool(score.suite))
    if score.suite:
        compared, deciding = _on_suite(members, b)
    else:
        compared, deciding = _on_corpus(members[0])
    compared = replace(
        compared,
        comparison_id=digest(["compare", _id_of(a), _id_of(b)])[:16],
        reference=a.name,
        candidate=b.name,
        reference_id=_id_of(a),
        evaluation_id=_id_of(b),
        notes=tuple(dict.fromkeys(note for sums in members for note in _notes(sums))),
    )
    if are_checkpoints:
        return _with_seed_noise(compared, a, b, peers)

    needed = deciding.needed(compared.paired.documents)
    noise = deciding.seed_noise
    return replace(
        _with_runs(compared, a, b),
        run_share=deciding.run_share,
        runs_needed=needed.runs,
        documents_needed=needed.documents,
        needs_both=needed.takes_both,
        seed_noise=noise,
        is_within_seed_noise=None if noise is None else abs(deciding.value) <= noise,
    )


def _with_seed_noise(compared: Compared, a: Side, b: Side, peers: Iterable[Recipe]) -> Compared:
    """Sets the difference of two checkpoints against that between the runs of one recipe.

    It takes their own recipes if either has several runs at their step, and else all that have.
    """
    first, second = a.scores[0].first, b.scores[0].first
    compared = replace(_with_runs(compared, a, b), is_one_model=first.revision == second.revision)
    if first.run == second.run or compared.is_one_model:
        return compared
    if first.recipe and first.recipe == second.recipe:
        # One without a step, such as checkpoint-final, may be at the other's.
        is_one_step = None in (first.step, second.step) or first.step == second.step
        compared = replace(compared, is_one_recipe=is_one_step)
    if first.step != second.step:
        return compared

    per_token = compared.deciding_measure == "ppl_ratio"
    variances = seed_variances(peers, second.step, per_token)
    own = [variances[name] for name in {first.recipe, second.recipe} if name in variances]
    others = variances.values() if a.is_of_training and b.is_of_training else ()
    variance = pooled(own or others)
    difference = compared.estimates[compared.deciding_measure].value
    if per_token and difference:
        difference = math.log(difference)
    if variance is None or difference is None:
        return compared
    noise = seed_noise(variance)
    return replace(compared, seed_noise=noise, is_within_seed_noise=abs(difference) <= noise)


def _with_runs(compared: Compared, a: Side, b: Side) -> Compared:
    def listed(side: Side) -> tuple[RunScore, ...]:
        return tuple(
            RunScore(model=one.first.model, evaluation_id=one.id, score=one.interval.value)
            for one in side.scores
        )

    return replace(
        compared, reference_runs=listed(a), runs=listed(b), reference_step=a.step, step=b.step
    )


def _id_of(side: Side) -> str:
    ids = [score.id for score in side.scores]
    return ids[0] if len(ids) == 1 else digest(sorted(ids))[:16]


def _on_corpus(sums: RunSums) -> tuple[Compared, Contrast]:
    """Also returns the measure that decides which is better."""
    by_domain = {domain: _paired([own], [domain])[0] for domain, own in sums.by_domain().items()}
    flags = holm([paired.p_value for paired in by_domain.values()])
    domains = tuple(
        PairedDomain(domain=domain, paired=paired, is_flagged=flag)
        for (domain, paired), flag in zip(by_domain.items(), flags, strict=True)
    )
    paired, deciding = _paired([sums], [None])
    moved = moved_most(sums.mean_documents())
    if _is_withheld(sums):
        moved = tuple(map(without_byte_measures, moved))
    compared = replace(
        with_names_and_settings(sums.results[0], sums.last, paired),
        domains=domains,
        moved_most=moved,
        share_scored=sums.share_scored,
        is_on_all_parts=sums.is_on_all_parts,
    )
    if not sums.last.is_task:
        return compared, deciding

    accuracy = sums.answers("acc")
    answers = PairedAnswers(
        reference_acc=float(accuracy.reference.mean()),
        acc=float(accuracy.candidate.mean()),
        acc_delta=_interval(accuracy),
        acc_norm_delta=_interval(sums.answers("acc_norm")),
        answer_share_delta=_interval(sums.answers("answer_share")),
        flips=Flips(acc_p_value=accuracy.p_value),
    )
    return replace(compared, answers=answers), accuracy


def _on_suite(members: Sequence[RunSums], b: Side) -> tuple[Compared, Contrast]:
    score = b.scores[-1]
    contrasts = [
        sums.as_member(name, score) for sums, name in zip(members, score.measures, strict=True)
    ]
    flags = holm([contrast.p_value for contrast in contrasts])
    listed = tuple(
        PairedMember(
            corpus=sums.last.corpus,
            measure=measure,
            reference_score=float(contrast.reference.mean()),
            score=float(contrast.candidate.mean()),
            score_delta=_interval(contrast),
            p_value=contrast.p_value,
            is_flagged=flag,
        )
        for sums, measure, contrast, flag in zip(
            members, score.measures, contrasts, flags, strict=True
        )
    )
    mean = Contrast.mean(contrasts, score.sources)
    paired = replace(_paired(members, score.sources)[0], p_value=mean.p_value)
    first = members[0]
    compared = replace(
        with_names_and_settings(first.results[0], first.last, paired),
        corpus=score.name,
        suite=score.name,
        reference_score=float(mean.reference.mean()),
        score=float(mean.candidate.mean()),
        score_delta=_interval(mean),
        members=listed,
        is_above_chance=bool(
            score.suite and score.suite.is_of_tasks and score.suite.is_above_chance
        ),
        answers=PairedAnswers(
            flips=Flips(acc_p_value=mean.p_value if first.last.is_task else None)
        ),
        share_scored=min(sums.share_scored for sums in members),
    )
    return compared, mean


def _paired(members: Sequence[RunSums], sources: Sequence[object]) -> tuple[Paired, Contrast]:
    """Measures the loss as the mean over the members, and returns the measure that it tests."""
    bits = Contrast.mean([sums.bits_per_byte() for sums in members], sources)
    clusters = [sums.clusters for sums in members]
    paired = Paired(
        documents=sum(sums.documents for sums in members),
        bytes=sum(sums.bytes for sums in members),
        cluster_unit=min(unit for unit, _ in clusters),
        clusters=sum(count for _, count in clusters),
    )
    has_bits = math.isfinite(bits.value) and not any(map(_is_withheld, members))
    if has_bits:
        paired = replace(
            paired,
            reference_bpb=float(bits.reference.mean()),
            bpb=float(bits.candidate.mean()),
            bpb_delta=_interval(bits),
        )
    tested = bits
    if all(sums.has_same_tokens for sums in members):
        nats = Contrast.mean([sums.nats_per_token() for sums in members], sources)
        level = exp(float(nats.reference.mean()))
        ratio = Interval(*map(exp, nats.estimate().ends))
        paired = replace(
            paired,
            tokens=sum(sums.tokens for sums in members),
            reference_ppl=level,
            ppl=exp(float(nats.candidate.mean())),
            ppl_ratio=ratio,
            ppl_delta=Interval(*(_change_from(level, end) for end in ratio)),
        )
        if not has_bits or members[0].is_on_all_parts:
            tested = nats
    return replace(paired, p_value=tested.p_value), tested


def _change_from(perplexity: float | None, ratio: float | None) -> float | None:
    return None if perplexity is None or ratio is None else perplexity * (ratio - 1)


def _interval(contrast: Contrast) -> Interval:
    return Interval(*contrast.estimate().ends)


def _is_withheld(sums: RunSums) -> bool:
    return any(result.is_withheld for result in sums.results)


def _notes(sums: RunSums) -> list[str]:
    notes = list(notes_on(sums.results[0], sums.last, sums.has_same_tokens, shared=None))
    scored = max(result.documents for result in sums.results)
    if sums.documents < scored and sums.share_scored == 1:
        notes.append(
            f"They are compared on the {sums.documents:,} documents of {sums.last.corpus} that all "
            f"scored, out of {scored:,}."
        )
    notes += outdated_among(sums.results[1:-1])
    if sums.last.max_documents:
        notes.append(f"{sums.last.corpus} was cut to {sums.last.max_documents:,} documents.")
    if len(sums.results) > 2 and len(set(map(scorer_of, sums.results))) > 1:
        notes.append(
            "The runs were not all scored with one engine, dtype and options, which also moves "
            "their scores."
        )
    if sums.last.emitted.emitted_tokens and sums.has_same_tokens and not sums.is_on_all_parts:
        notes.append(f"This leaves out the tool calls and ends of turn of {sums.last.corpus}.")
    return notes
