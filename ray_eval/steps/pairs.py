"""A gate's pairs of evaluations, and whether the two of a pair can be compared token by token."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ray_eval.core.errors import InputError, suggest
from ray_eval.core.fingerprints import digest
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.spec.job import EACH_DOMAIN, NO_DOMAIN, Gate, Job, Limits
from ray_eval.steps.evaluation import Evaluation, Sampling
from ray_eval.store.columns import Row


@dataclass(frozen=True)
class Pair:
    reference: Evaluation
    candidate: Evaluation
    is_noise_floor: bool = False
    number: int = field(default=0, compare=False)
    """The candidate's place in the job. Names may repeat, and `auto` picks engines by context."""

    def __str__(self) -> str:
        return f"{self.candidate} against {self.reference.checkpoint.name}"

    @cached_property
    def id(self) -> str:
        return digest(["gate", self.reference.id, self.candidate.id])[:16]

    @property
    def scores_corpus(self) -> bool:
        """Is false for a server without prompt log-probs, which needs no result on either side."""
        server = self.candidate.checkpoint.server
        return server is None or server.scores_prompts

    def record(self) -> Row:
        """Returns the columns of `comparisons` that say what was compared."""
        reference = self.reference.record()
        candidate = self.candidate.record()
        settings = "protocol", "context", "stride", "engine", "dtype", "quantization"
        return {
            "comparison_id": self.id,
            "is_noise_floor": self.is_noise_floor,
            "reference": reference["model"],
            "candidate": candidate["model"],
            "candidate_number": self.number,
            "reference_id": reference["evaluation_id"],
            **{name: candidate[name] for name in ("evaluation_id", "corpus", *settings)},
            **{f"reference_{name}": reference[name] for name in settings},
        }


def references_among(job: Job, evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Takes all the job's evaluations. Those of a gate's reference come first."""
    return [one for one in evaluations if one.model_number == 0] if job.gate else []


def references_of(job: Job, evaluations: Sequence[Evaluation]) -> list[Evaluation | None]:
    """Returns the reference of each that has one. Every model has the same corpora in turn."""
    references = references_among(job, evaluations)
    each = len(references)
    return [references[n % each] if 0 < each <= n else None for n in range(len(evaluations))]


def with_shared_tokenizers(job: Job, evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Gives its reference's tokenizer to a server, and where only one side has llama.cpp's.

    llama.cpp and Transformers differ on a few tokens of most long texts, and KLD needs equal ids.
    """

    def takes_it(reference: Evaluation, candidate: Evaluation) -> bool:
        own = candidate.checkpoint
        names_another = own.given.tokenizer and own.tokenizer != reference.checkpoint.tokenizer
        is_mixed = reference.has_llama_cpp_tokenizer != candidate.has_llama_cpp_tokenizer
        return (is_mixed or candidate.is_served) and not names_another

    return [
        replace(one, tokenized_as=reference) if reference and takes_it(reference, one) else one
        for reference, one in zip(references_of(job, evaluations), evaluations, strict=True)
    ]


def pairs_of(job: Job, evaluations: Sequence[Evaluation]) -> list[Pair]:
    sides = list(zip(references_of(job, evaluations), evaluations, strict=True))
    pairs = [
        Pair(reference, candidate, number=candidate.model_number)
        for reference, candidate in sides
        if reference
    ]
    if job.gate and job.gate.noise_floor:
        pairs += [Pair(one, one, is_noise_floor=True) for reference, one in sides if not reference]
    return list({(pair.id, str(pair), pair.is_noise_floor): pair for pair in pairs}.values())


def in_gate(sampling: Sampling, gate: Gate | None, reference: Evaluation | None) -> Sampling:
    """Where a gate's sample ends depends on the reference and the limits, and so does its id."""
    if not gate:
        return sampling
    limits = gate.early_stop and gate.model_dump(include={*Limits.model_fields, "domains"})
    return replace(sampling, gate=digest([reference.id if reference else None, limits]))


def check_domains(gate: Gate, present: set[str | None]) -> None:
    known = {domain or NO_DOMAIN for domain in present}
    unknown = gate.domains.keys() - known - {EACH_DOMAIN}
    if unknown:
        name = min(unknown)
        raise InputError(
            f"The gate limits the domain {name!r}, which has no text. {suggest(name, known)}"
        )


def check_vocabularies(pair: Pair, reference: Tokenizer, candidate: Tokenizer) -> None:
    sizes = {side.checkpoint.vocabulary or 0 for side in (pair.reference, pair.candidate)}
    reference_tokens = _within(reference.vocabulary(), max(sizes))
    tokens = _within(candidate.vocabulary(), max(sizes))
    unlike = reference_tokens.keys() ^ tokens.keys() or {
        number
        for number, token in reference_tokens.items()
        if token and tokens[number] and token != tokens[number]
    }
    lacks_rows = len(sizes) > 1 and 0 < min(sizes) <= max(tokens)
    if unlike or lacks_rows:
        raise InputError(
            f"{pair}: their vocabularies differ by more than padding, as at the id "
            f"{min(unlike, default=min(sizes))}, so there is no KLD between them. Score both with "
            "`run`, and use `compare`."
        )


def _within(tokens: dict[int, str | None], rows: int) -> dict[int, str | None]:
    """Leaves out added tokens that neither model has a row for, as a GGUF file does."""
    return {number: token for number, token in tokens.items() if token or not 0 < rows <= number}


def have_same_ids(a: TokenizedCorpus, b: TokenizedCorpus) -> bool:
    return [part.checksum for part in a.parts] == [part.checksum for part in b.parts]


def check_tokens(pair: Pair, reference: TokenizedCorpus, candidate: TokenizedCorpus) -> None:
    windowing = pair.reference.windowing

    def prefix(corpus: TokenizedCorpus) -> object:
        restores_bos = windowing.rule.restores_bos and corpus.specials.adds_bos
        return windowing.prefix(corpus.specials), restores_bos

    if not have_same_ids(reference, candidate) and not pair.candidate.tokenized_as:
        difference = "the ids that they give for this text"
    elif prefix(reference) != prefix(candidate):
        difference = "the token that they put in front"
    else:
        return
    raise InputError(
        f"{pair}: their tokenizers differ in {difference}. If the ids mean the same to both, give "
        "both one tokenizer with --tokenizer."
    )
