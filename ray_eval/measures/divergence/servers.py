"""Judges a server, which has a sampled KLD in place of the exact one. See docs/servers.md."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from ray_eval.measures.divergence.verdicts import (
    LIMITS,
    accuracy_checks,
    check_of,
    growth_to_decide,
    limits_on,
    measured,
    part_checks,
    verdict_of,
)
from ray_eval.spec.job import NO_DOMAIN, Gate, Limits
from ray_eval.stats.sampled_kld import LEAST_PROMPTS, LEAST_TOKENS, is_enough, sampled_kld
from ray_eval.store.columns import Interval
from ray_eval.store.records import Check, Comparison, Paired, PairedDomain, Sampled, TemplateCheck

_NO_PROMPTS = "The server gives no log-probs of a prompt"
_WHY_UNMEASURED = {
    "ppl_ratio": f"{_NO_PROMPTS}, so it has no perplexity ratio.",
    "top1_agreement": "The server does not name its likeliest tokens in a prompt, so it has no "
    "top-1 agreement.",
    "acc_delta": f"{_NO_PROMPTS}, so it has no accuracy.",
    "sampled_kld": "The server does not say enough of what it generates, so it has no sampled KLD. "
    "To judge it by its perplexity alone, set the gate's max_kld to null.",
}
_NOISY = (
    "Its answers to one request differ by {:.2g} nats, so some may be beyond the limit on KLD. "
    "Gate each of its replicas, or gate it while it has no traffic."
)


def sampled_from(tokens: pl.DataFrame) -> Sampled:
    """Takes rows of `generated_tokens`."""
    if tokens.is_empty():
        return Sampled(sampled_tokens=0, sampled_prompts=0)
    ends = sampled_kld(*(tokens[name].to_numpy() for name in ("prompt", "nll", "reference_nll")))
    return Sampled(
        sampled_kld=Interval(*ends),
        sampled_tokens=len(tokens),
        sampled_prompts=tokens["prompt"].n_unique(),
    )


def judge_server(
    gate: Gate,
    comparison: Comparison,
    domains: Sequence[PairedDomain],
    generated: pl.DataFrame | None,
    templates: Sequence[TemplateCheck] | None,
) -> Comparison:
    """A limit that cannot be measured is left open, but for the default on perplexity."""
    checks: list[Check] = []
    notes: list[str] = []
    scopes: list[tuple[str | None, Limits | None, Paired]] = [(None, gate, comparison.paired)]
    named = {one.domain or NO_DOMAIN: one.paired for one in domains}
    scopes += [(name, limits_on(name, gate), paired) for name, paired in named.items()]

    needed = 0.0
    for name, limits, paired in scopes:
        if not limits:
            continue
        sampled = None if generated is None else sampled_from(_within(name, generated))
        for key, check, is_measured in _checks(name, limits, paired, sampled):
            if not is_measured:
                notes.append(_WHY_UNMEASURED[check.measure])
            if sampled and (check.measure, check.verdict) == ("sampled_kld", "inconclusive"):
                needed = max(needed, _growth(check, sampled))
            elif _may_hide_a_replica(check, comparison.probe_noise or 0):
                check = replace(check, verdict="inconclusive")
                notes.append(_NOISY.format(comparison.probe_noise))
            if is_measured or key != "max_ppl_ratio" or key in limits.model_fields_set:
                checks.append(check)

    of_accuracy = accuracy_checks(gate, comparison)
    checks += of_accuracy
    if of_accuracy and comparison.answers.acc_delta.value is None:
        notes.append(_WHY_UNMEASURED["acc_delta"])
    checks += part_checks(gate, comparison.turn_parts or ())
    if templates is not None:
        checks += _template_check(templates)
        note, fault = _about_templates(templates)
        notes.append(note)
        comparison = replace(comparison, template_fault=fault)

    verdict = verdict_of(checks, comparison.paired.tokens)
    if needed and verdict.verdict == "inconclusive":
        notes.append(_more_tokens(needed * (comparison.sampled.sampled_tokens or 0)))
    all_notes = (*comparison.notes, *dict.fromkeys(notes))
    return replace(comparison, **verdict._asdict(), notes=all_notes)


def _within(domain: str | None, generated: pl.DataFrame) -> pl.DataFrame:
    if domain is None:
        return generated
    return generated.filter(pl.col("domain").fill_null(NO_DOMAIN) == domain)


def _checks(
    domain: str | None, limits: Limits, paired: Paired, sampled: Sampled | None
) -> Iterator[tuple[str, Check, bool]]:
    """Yields each limit's key, its check, and whether this server can be measured for it."""
    for key, measure in LIMITS.items():
        limit = getattr(limits, key)
        if not limit:
            continue
        if measure == "ppl_ratio" and paired.tokens:  # Its value is None past the largest float.
            yield key, check_of(domain, measure, paired.ppl_ratio, limit), True
        elif measure != "kld":
            found = paired.estimates[measure]
            yield key, measured(domain, measure, found, limit), found.value is not None
        else:
            own = sampled or Sampled()
            check = measured(domain, "sampled_kld", own.sampled_kld, limit)
            is_large = is_enough(own.sampled_tokens or 0, own.sampled_prompts or 0)
            if check.verdict == "pass" and not is_large:
                check = replace(check, verdict="inconclusive")
            yield key, check, sampled is not None


def _may_hide_a_replica(check: Check, noise: float) -> bool:
    """A pass is for the mean over all that answers at the URL, which may be several models.

    A small KLD is half the square of a distance in log-probs, and such distances add up at worst.
    """
    if (check.measure, check.verdict) != ("sampled_kld", "pass"):
        return False
    return (math.sqrt(2 * (check.high or 0)) + noise) ** 2 / 2 > check.limit


def _growth(check: Check, sampled: Sampled) -> float:
    """Returns how many times the generated tokens would decide it."""
    if not (sampled.sampled_tokens and sampled.sampled_prompts):
        return math.inf
    least = max(LEAST_TOKENS / sampled.sampled_tokens, LEAST_PROMPTS / sampled.sampled_prompts)
    return max(least, growth_to_decide([check]) if check.high is not None else 1)


def _more_tokens(tokens: float) -> str:
    amount = f" to about {float(f'{1.1 * tokens:.2g}'):,.0f}" if tokens < 1e9 else ""
    return (
        f"To decide the sampled KLD, raise --max-generated-tokens{amount}. A pass needs at least "
        f"{LEAST_TOKENS:,} tokens from {LEAST_PROMPTS} prompts, also in a domain that has a limit."
    )


def _template_check(templates: Sequence[TemplateCheck]) -> list[Check]:
    verdicts = [one.verdict for one in templates]
    if not verdicts:
        return []
    share = verdicts.count("fail") / len(verdicts)
    check = check_of(None, "chat_template", Interval(share), 0.0)
    if "fail" in verdicts:
        return [replace(check, verdict="fail")]
    if "inconclusive" in verdicts:
        return [replace(check, value=None)]
    return [replace(check, verdict="pass")]


def _about_templates(templates: Sequence[TemplateCheck]) -> tuple[str, str | None]:
    """Returns a note, and apart from it the first fault, which quotes the user's text."""
    if not templates:
        return "Its chat template was not checked: it gives no prompt's ids, or no chat fits.", None
    for verdict, fate in ("fail", "differs on"), ("inconclusive", "could not be checked on"):
        own = [one for one in templates if one.verdict == verdict]
        if own:
            note = f"Its chat template {fate} {len(own)} of {len(templates)} chats."
            return note, f"In chat {own[0].document_id}: {own[0].reason}"
    return f"Its chat template gives the reference's tokens on {len(templates)} chats.", None
