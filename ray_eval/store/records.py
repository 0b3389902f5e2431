"""Defines results, comparisons, changes and runs. docs/tables.md describes each field.

The fields are the stored columns, in their order. Changing them needs a new format.
"""

from dataclasses import dataclass
from datetime import datetime

from ray_eval.spec.engine_options import SERVER
from ray_eval.spec.windows import TASK
from ray_eval.store.columns import Interval, Record

UNKNOWN = Interval()


def protocol_label(protocol: str, **settings: int | None) -> str:
    """Returns a text such as "sliding, context 8, stride 4"."""
    numbers = [f"{name.replace('_', ' ')} {value}" for name, value in settings.items() if value]
    return ", ".join([protocol, *numbers])


class Scored:
    """Answers the questions that results, comparisons and changes share."""

    protocol: str
    context: int
    stride: int | None
    share_scored: float

    @property
    def is_task(self) -> bool:
        return self.protocol == TASK

    @property
    def is_sample(self) -> bool:
        return self.share_scored < 1

    @property
    def protocol_label(self) -> str:
        return protocol_label(self.protocol, context=self.context, stride=self.stride)


@dataclass(frozen=True, kw_only=True)
class Answers(Record):
    """Holds a task's measures. They are all None for ordinary text."""

    acc: Interval = UNKNOWN
    acc_norm: Interval = UNKNOWN
    answer_bpb: Interval = UNKNOWN
    answer_share: Interval = UNKNOWN
    answer_ppl: float | None = None
    chance: float | None = None
    questions: int | None = None
    questions_truncated: int | None = None


@dataclass(frozen=True, kw_only=True)
class Metric(Record):
    """Holds one of the metrics that a task of lm-eval defines. Only a mean has an interval."""

    metric: str
    value: float | None
    low: float | None
    high: float | None
    is_mean: bool
    higher_is_better: bool
    is_by_size: bool = True
    """Is false if each task of a group counts once, whatever its number of questions."""

    @property
    def interval(self) -> Interval:
        return Interval(self.value, self.low, self.high)


@dataclass(frozen=True, kw_only=True)
class Emitted(Record):
    """Holds the loss, in nats per token, on all that a chat's assistant emits and on each part.

    They are all None unless the corpus holds chats.
    """

    emitted_tokens: int | None = None
    emitted_nll: float | None = None
    emitted_loss: Interval = UNKNOWN
    content_tokens: int | None = None
    content_loss: float | None = None
    reasoning_tokens: int | None = None
    reasoning_loss: float | None = None
    tool_call_tokens: int | None = None
    tool_call_loss: float | None = None
    end_of_turn_tokens: int | None = None
    end_of_turn_loss: float | None = None
    markup_tokens: int | None = None
    markup_loss: float | None = None


@dataclass(frozen=True, kw_only=True)
class Result(Record, Scored):
    evaluation_id: str
    model: str
    corpus: str
    protocol: str
    context: int
    stride: int | None = None
    engine: str
    dtype: str
    series: str | None = None
    step: int | None = None
    tags: tuple[str, ...] | None = None

    documents: int
    tokens: int
    bytes: int
    chars: int
    words: int | None = None
    nll: float
    nll_se: float | None = None
    nll_se_iid: float | None = None
    ppl: Interval
    bits_per_token: float | None
    bpb: Interval
    bpc: float | None = None
    word_ppl: float | None = None
    cluster_unit: str
    clusters: int
    nll_std: float | None = None
    tokens_needed: int | None = None
    tokens_needed_iid: int | None = None
    macro_ppl: float | None = None
    macro_bpb: float | None = None

    vocabulary: int | None = None
    compressed_bytes: int | None = None
    weight_bytes: int | None = None
    description_bytes: int | None = None
    entropy_ppl: Interval = UNKNOWN
    top1_accuracy: Interval = UNKNOWN
    best_temperature: float | None = None
    best_temperature_ppl: float | None = None
    nll_median: float | None = None
    nll_p90: float | None = None
    nll_p99: float | None = None
    nll_p999: float | None = None
    nll_max: float | None = None
    temperatures: str | None = None

    windows: int
    tokens_left_out: int
    documents_skipped: int
    documents_broken: int
    documents_excluded: int
    documents_unselected: int
    full_context_share: float
    corpus_source: str
    corpus_fingerprint: str
    text_fingerprint: str
    text_field: str | None = None
    id_field: str | None = None
    domain_field: str | None = None
    corpus_options: str | None = None
    max_documents: int | None = None
    max_windows: int | None = None
    join: str
    prefix_token: int | None = None

    tokenizer: str
    tokenizer_revision: str | None = None
    tokenizer_fingerprint: str
    model_source: str
    revision: str
    quantization: str | None = None
    engine_options: str
    method: str
    versions: str
    hardware: str
    trust_remote_code: bool
    has_tokens: bool
    worker_seconds: float
    created_at: datetime
    listed_at: datetime
    bytes_lost: int | None = None
    bytes_changed: int | None = None
    withdrawn: str | None = None

    share_scored: float = 1.0
    ppl_corpus_low: float | None = None
    ppl_corpus_high: float | None = None
    precision: float | None = None
    precision_per_domain: float | None = None
    seed: int | None = None
    sample_of: str | None = None
    control_ids: tuple[str, ...] | None = None
    tokens_fed: int | None = None
    flops_per_token: int | None = None
    shots: int | None = None
    is_default_context: bool = False
    answers: Answers = Answers()
    emitted: Emitted = Emitted()
    format: int | None = None
    outdated: str | None = None
    recipe: str | None = None
    parameters: int | None = None
    metrics: tuple[Metric, ...] | None = None
    records_id: str | None = None

    @property
    def run(self) -> str:
        """Names the training run that it comes from."""
        return self.series or self.model

    @property
    def scored_tokens(self) -> int:
        """Returns the text's tokens and, in chats, all else that the assistant emits."""
        return self.emitted.emitted_tokens or self.tokens

    @property
    def mean_loss(self) -> float:
        """Returns the nats for each of `scored_tokens`."""
        return (self.emitted.emitted_nll or self.nll) / self.scored_tokens

    @property
    def whole_id(self) -> str:
        """Returns the id of the result that scores every document."""
        return self.sample_of or self.evaluation_id

    @property
    def windowing(self) -> tuple[str, int, int | None, int | None]:
        """Returns the settings that cut its text into windows."""
        return self.protocol, self.context, self.stride, self.max_windows

    @property
    def protocol_label(self) -> str:
        return protocol_label(
            self.protocol,
            context=self.context,
            stride=self.stride,
            max_documents=self.max_documents,
            max_windows=self.max_windows,
        )

    @property
    def is_withheld(self) -> bool:
        """Says whether its measures per byte are left out, because its tokenizer loses text."""
        return bool(self.bytes_lost) and self.bpb.value is None


@dataclass(frozen=True, kw_only=True)
class ViewedResult(Result):
    """Adds what the views know of a result from the others in its store."""

    is_earlier_text: bool = False
    final_of: str | None = None
    """The run that it belongs to, if it is in no series."""

    @property
    def run(self) -> str:
        return self.final_of or super().run


@dataclass(frozen=True, kw_only=True)
class SuiteResult(Result):
    """Holds a model's score on a suite, which has the place of the corpus. It is not stored."""

    score: Interval


@dataclass(frozen=True, kw_only=True)
class Member(Record):
    """Names a corpus of a suite, and the column of `results` that it counts by."""

    corpus: str
    corpus_fingerprint: str
    measure: str
    averaged: tuple[str, ...] = ()
    """In a group of lm-eval, the metrics whose plain mean over the members is its aggregate."""


@dataclass(frozen=True, kw_only=True)
class Domain(Record):
    """Holds the columns of `domains` that reports show."""

    domain: str | None
    documents: int
    tokens: int
    bytes: int
    ppl: Interval
    bpb: Interval
    share_scored: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Paired(Record):
    """Holds a candidate's measures against a reference's, on the text that both scored."""

    documents: int
    tokens: int | None = None
    bytes: int
    reference_ppl: float | None = None
    ppl: float | None = None
    reference_bpb: float | None = None
    bpb: float | None = None
    ppl_ratio: Interval = UNKNOWN
    ppl_delta: Interval = UNKNOWN
    bpb_delta: Interval = UNKNOWN
    kld: Interval = UNKNOWN
    top1_agreement: Interval = UNKNOWN
    rms_dp: Interval = UNKNOWN
    confident_tokens: int | None = None
    confident_flip_rate: Interval = UNKNOWN
    p_value: float | None = None
    cluster_unit: str
    clusters: int

    @property
    def estimates(self) -> dict[str, Interval]:
        return _intervals(self)


@dataclass(frozen=True, kw_only=True)
class PairedDomain(Record):
    domain: str | None
    paired: Paired
    is_flagged: bool


@dataclass(frozen=True, kw_only=True)
class PairedTurnPart(Record):
    """Holds the paired measures of one part of the assistant's turns. Only a gate has them all."""

    turn_part: str
    tokens: int
    ppl_ratio: Interval
    kld: float | None = None
    top1_agreement: float | None = None


@dataclass(frozen=True, kw_only=True)
class Flips(Record):
    """Counts the questions that only one model of a pair answers rightly."""

    flipped_to_right: int | None = None
    flipped_to_wrong: int | None = None
    acc_p_value: float | None = None


@dataclass(frozen=True, kw_only=True)
class PairedAnswers(Record):
    """Holds a candidate's answers against a reference's. They are all None for ordinary text."""

    reference_acc: float | None = None
    acc: float | None = None
    acc_delta: Interval = UNKNOWN
    acc_norm_delta: Interval = UNKNOWN
    answer_share_delta: Interval = UNKNOWN
    flips: Flips = Flips()


@dataclass(frozen=True, kw_only=True)
class PairedMetric(Record):
    metric: str
    reference_value: float | None
    value: float | None
    delta: Interval
    p_value: float | None = None
    questions: int | None = None
    """For a mean, the number that have it on both sides."""
    is_mean: bool
    higher_is_better: bool


@dataclass(frozen=True, kw_only=True)
class Check(Record):
    """Holds one limit of a gate against all the text or against a domain."""

    domain: str | None
    measure: str
    value: float | None
    """Is None if it could not be measured."""
    low: float | None
    high: float | None
    limit: float
    verdict: str

    @property
    def needs_more_text(self) -> bool:
        is_of_corpus = self.value is not None and self.measure != "sampled_kld"
        return self.verdict == "inconclusive" and is_of_corpus


@dataclass(frozen=True, kw_only=True)
class Sampled(Record):
    """Holds the KLD of what a server generated. They are all None for any other candidate."""

    sampled_kld: Interval = UNKNOWN
    sampled_tokens: int | None = None
    sampled_prompts: int | None = None


@dataclass(frozen=True, kw_only=True)
class TemplateCheck(Record):
    """Says whether a server's chat template gives the reference's tokens for one chat."""

    document_id: str
    verdict: str
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class Comparison(Record, Scored):
    comparison_id: str
    reference: str
    candidate: str
    corpus: str
    verdict: str | None = None
    paired: Paired
    kld_median: float | None = None
    kld_p99: float | None = None
    kld_p999: float | None = None
    kld_max: float | None = None
    checks: tuple[Check, ...] | None = None
    tokens_needed: int | None = None
    rank: int | None = None
    tied_with: tuple[int, ...] | None = None
    is_noise_floor: bool = False

    evaluation_id: str
    protocol: str
    engine: str
    dtype: str
    quantization: str | None = None
    context: int
    stride: int | None = None
    size: int | None = None
    reference_id: str
    reference_protocol: str
    reference_engine: str
    reference_dtype: str
    reference_quantization: str | None = None
    versions: str | None = None
    reference_versions: str | None = None
    reference_context: int
    reference_stride: int | None = None
    reference_size: int | None = None
    notes: tuple[str, ...] = ()
    created_at: datetime | None = None
    share_scored: float = 1.0
    answers: PairedAnswers = PairedAnswers()
    turn_parts: tuple[PairedTurnPart, ...] | None = None
    cache_size: int | None = None
    reference_cache_size: int | None = None
    engine_options: str | None = None
    reference_engine_options: str | None = None
    run_id: str | None = None
    candidate_number: int | None = None
    method: str | None = None
    full_context_share: float | None = None
    sampled: Sampled = Sampled()
    probe_noise: float | None = None
    template_fault: str | None = None
    metrics: tuple[PairedMetric, ...] | None = None

    @property
    def is_served(self) -> bool:
        return self.engine == SERVER

    @property
    def has_results(self) -> bool:
        """Is false for a server without prompt log-probs, which is judged by what it generates."""
        return not self.is_served or self.paired.tokens is not None

    @property
    def either_kld(self) -> Interval:
        return self.sampled.sampled_kld if self.is_served else self.paired.kld

    @property
    def estimates(self) -> dict[str, Interval]:
        """Returns every measure that has an interval, by the name of its column."""
        return _intervals(self.answers) | _intervals(self.paired) | _intervals(self.sampled)

    @property
    def deciding_p_value(self) -> float | None:
        """Returns the p-value of the change in accuracy for a task, and in loss for text."""
        return self.answers.flips.acc_p_value if self.is_task else self.paired.p_value

    @property
    def deciding_checks(self) -> list[Check]:
        return [check for check in self.checks or () if check.verdict == self.verdict]


@dataclass(frozen=True, kw_only=True)
class Change(Record, Scored):
    """Compares a result with an earlier one, overall or in one domain."""

    run_id: str | None = None
    evaluation_id: str
    model: str
    series: str | None = None
    step: int | None = None
    listed_at: datetime
    corpus: str
    protocol: str
    context: int
    stride: int | None = None
    against: str
    reference: str
    reference_id: str
    domain: str | None = None
    ppl_ratio: Interval
    p_value: float | None = None
    clusters: int
    is_overall: bool
    is_regression: bool = False
    share_scored: float = 1.0
    acc_delta: Interval = UNKNOWN
    flips: Flips = Flips()
    min_change: float | None = None
    suite: str | None = None


@dataclass(frozen=True, kw_only=True)
class UnscoredCandidate(Record):
    candidate: str
    size: int | None = None


@dataclass(frozen=True, kw_only=True)
class Run(Record):
    run_id: str
    job: str | None = None
    host: str
    status: str
    error: str | None = None
    started_at: datetime
    ended_at: datetime | None = None
    scored: int | None = None
    reused: int | None = None
    failed: int | None = None
    waiting: int | None = None
    compared: int | None = None
    regressions: int | None = None
    tokens: int | None = None
    tokens_per_second: float | None = None
    worker_hours: float | None = None
    webhook: str | None = None
    tokens_reused: int | None = None
    judged: int | None = None
    gate_groups: int | None = None
    unscored: tuple[UnscoredCandidate, ...] | None = None
    min_change: float | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome(Record):
    """Says what became of an evaluation in a run, or of a model that was not evaluated."""

    run_id: str | None = None
    evaluation_id: str | None = None
    model: str
    corpus: str | None = None
    protocol: str | None = None
    context: int | None = None
    stride: int | None = None
    outcome: str
    reason: str | None = None
    verdict: str | None = None
    revision: str | None = None


def _intervals(record: Record) -> dict[str, Interval]:
    return {name: value for name, value in vars(record).items() if isinstance(value, Interval)}
