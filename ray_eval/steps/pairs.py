"""A gate's pairs of evaluations, and whether the two of a pair can be compared token by token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ray_eval.core.errors import InputError, suggest
from ray_eval.core.fingerprints import digest
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.spec.job import EACH_DOMAIN, Gate, Job, Limits, evaluations_per_model
from ray_eval.spec.windows import Windowing
from ray_eval.steps.evaluation import Evaluation
from ray_eval.store.store import Row

_SAME_TOKENIZER = "If the ids mean the same to both, give both one tokenizer with --tokenizer."


@dataclass(frozen=True)
class Pair:
    reference: Evaluation
    candidate: Evaluation
    is_noise_floor: bool = False

    def __str__(self) -> str:
        return f"{self.candidate} against {self.reference.checkpoint.name}"

    @cached_property
    def id(self) -> str:
        return digest(["gate", self.reference.id, self.candidate.id])[:16]

    def record(self) -> Row:
        """The columns of `comparisons` that say what was compared."""
        described = described_pair(self.reference.record(), self.candidate.record())
        return described | {"comparison_id": self.id, "is_noise_floor": self.is_noise_floor}


def described_pair(reference: Row, candidate: Row) -> Row:
    """From two rows of `results`."""
    settings = "protocol", "context", "stride", "engine", "dtype", "quantization"
    return {
        "reference": reference["model"],
        "candidate": candidate["model"],
        "reference_id": reference["evaluation_id"],
        **{name: candidate[name] for name in ("evaluation_id", "corpus", *settings)},
        **{f"reference_{name}": reference[name] for name in settings},
    }


def own_measures(reference: Row, candidate: Row) -> Row:
    """For a comparison of samples, whose shared documents tell each model's level less well."""
    sides = {"reference_": reference, "": candidate}
    return {side + name: row[name] for side, row in sides.items() for name in ("ppl", "bpb")}


def pairs_of(job: Job, settled: Sequence[Evaluation]) -> list[Pair]:
    """From all of a job's evaluations, in the order that `expand` gives."""
    if not job.gate:
        return []
    each = evaluations_per_model(job)
    references = settled[:each]
    pairs = [Pair(references[n % each], candidate) for n, candidate in enumerate(settled[each:])]
    pairs += [Pair(one, one, is_noise_floor=True) for one in references if job.gate.noise_floor]
    return list({(pair.id, str(pair), pair.is_noise_floor): pair for pair in pairs}.values())


def in_gate(evaluation: Evaluation, gate: Gate, reference: Evaluation | None) -> Evaluation:
    """Where a gate's sample ends depends on the reference and the limits, and so does its id."""
    if not evaluation.sampling:
        return evaluation
    limits = gate.early_stop and gate.model_dump(include={*Limits.model_fields, "domains"})
    sampling = replace(evaluation.sampling, gate=digest([reference and reference.id, limits]))
    return replace(evaluation, sampling=sampling)


def check_domains(gate: Gate, present: set[str | None]) -> None:
    known = {domain or "(none)" for domain in present}
    for name in sorted(gate.domains.keys() - known - {EACH_DOMAIN}):
        raise InputError(
            f"The gate limits the domain {name!r}, which has no text. {suggest(name, known)}"
        )


def check_tokens(
    pair: Pair, tokenizers: dict[str, Tokenizer], corpora: dict[str, TokenizedCorpus]
) -> None:
    """Both are by evaluation id."""
    both = pair.reference, pair.candidate
    theirs, ours = (tokenizers[evaluation.id].vocabulary() for evaluation in both)
    sizes = {evaluation.checkpoint.vocabulary or 0 for evaluation in both}
    unlike = sorted(theirs.keys() ^ ours.keys()) or [
        n for n, token in theirs.items() if token and ours[n] and token != ours[n]
    ]
    if unlike or (len(sizes) > 1 and 0 < min(sizes) <= max(ours)):
        raise InputError(
            f"{pair}: their vocabularies differ by more than padding, as at the id "
            f"{min(unlike, default=min(sizes))}, so there is no KLD between them. Score both with "
            "`run`, and use `compare`."
        )
    fed = [_fed(pair.reference.windowing, corpora[evaluation.id]) for evaluation in both]
    for name in fed[0]:
        if fed[0][name] != fed[1][name]:
            raise InputError(f"{pair}: their tokenizers differ in {name}. {_SAME_TOKENIZER}")


def _fed(windowing: Windowing, corpus: TokenizedCorpus) -> dict[str, object]:
    restores_bos = windowing.rule.restores_bos and corpus.specials.adds_bos
    return {
        "the ids that they give for this text": [part.checksum for part in corpus.parts],
        "the token that they put in front": (windowing.prefix(corpus.specials), restores_bos),
    }
