"""The tables' columns. docs/tables.md says what each means.

Polars refuses a folder of mixed schemas, so any change here needs a new format version and a
migration of the stored files, in opening.py.
"""

import polars as pl

FORMAT_VERSION = 2

Columns = dict[str, pl.DataType]


def _of(dtype: pl.DataType, names: str) -> Columns:
    return dict.fromkeys(names.split(), dtype)


def _text(names: str) -> Columns:
    return _of(pl.String(), names)


def _counts(names: str) -> Columns:
    return _of(pl.Int64(), names)


def _reals(names: str) -> Columns:
    return _of(pl.Float64(), names)


def _with_intervals(names: str) -> Columns:
    return _reals(" ".join(f"{name} {name}_low {name}_high" for name in names.split()))


_MEASURES = (
    _counts("documents tokens bytes chars words")
    | _reals("nll nll_se nll_se_iid ppl ppl_low ppl_high bits_per_token")
    | _reals("bpb bpb_low bpb_high bpc word_ppl")
    | _text("cluster_unit")
    | _counts("clusters")
    | _reals("nll_std")
    | _counts("tokens_needed tokens_needed_iid")
)
_SAMPLED = _reals("share_scored ppl_corpus_low ppl_corpus_high")
_OF_TASK = (
    _with_intervals("acc acc_norm answer_bpb answer_share")
    | _reals("answer_ppl chance")
    | _counts("questions questions_truncated")
)
_FLIPS = _counts("flipped_to_right flipped_to_wrong") | _reals("acc_p_value")
_OF_ANSWERS = (
    _reals("reference_acc acc")
    | _with_intervals("acc_delta acc_norm_delta answer_share_delta")
    | _FLIPS
)
_DOCUMENT = _text("evaluation_id") | _counts("document") | _text("document_id")

TABLES: dict[str, Columns] = {
    "results": _text("evaluation_id model corpus protocol")
    | _counts("context stride")
    | _text("engine dtype series")
    | _counts("step")
    | _of(pl.List(pl.String()), "tags")
    | _MEASURES
    | _reals("macro_ppl macro_bpb")
    | _counts("vocabulary compressed_bytes weight_bytes description_bytes")
    | _with_intervals("entropy_ppl top1_accuracy")
    | _reals("best_temperature best_temperature_ppl nll_median nll_p90 nll_p99 nll_p999 nll_max")
    | _text("temperatures")
    | _counts("windows tokens_left_out documents_skipped")
    | _counts("documents_broken documents_excluded documents_unselected")
    | _reals("full_context_share")
    | _text("corpus_source corpus_fingerprint text_fingerprint")
    | _text("text_field id_field domain_field corpus_options")
    | _counts("max_documents max_windows")
    | _text("join")
    | _counts("prefix_token")
    | _text("tokenizer tokenizer_revision tokenizer_fingerprint model_source revision")
    | _text("quantization engine_options method versions hardware")
    | _of(pl.Boolean(), "trust_remote_code has_tokens")
    | _reals("worker_seconds")
    | _of(pl.Datetime("us", "UTC"), "created_at listed_at")
    | _counts("bytes_lost bytes_changed")
    | _text("withdrawn")
    | _SAMPLED
    | _reals("precision precision_per_domain")
    | _counts("seed")
    | _text("sample_of")
    | _of(pl.List(pl.String()), "control_ids")
    | _counts("tokens_fed flops_per_token shots")
    | _OF_TASK,
    "domains": _text("evaluation_id domain") | _MEASURES | _SAMPLED,
    "documents": _DOCUMENT
    | _text("domain")
    | _counts("tokens bytes chars words tokens_left_out")
    | _reals("nll"),
    "spans": _DOCUMENT | _counts("span tokens bytes") | _reals("nll"),
    "samples": _DOCUMENT | _reals("weight"),
    "sample_groups": _text("evaluation_id") | _counts("group bytes") | _reals("nll"),
    "positions": _text("evaluation_id")
    | _counts("context_from context_to documents tokens")
    | _reals("nll"),
    "histogram": _text("evaluation_id") | _reals("nll_from nll_to") | _counts("tokens"),
    "tokens": _DOCUMENT | _counts("position token_id context bytes") | _reals("nll"),
    "tasks": _text("evaluation_id") | _OF_TASK | _counts("shots"),
    "task_domains": _text("evaluation_id domain") | _OF_TASK,
    "choices": _DOCUMENT
    | _text("domain")
    | _counts("choice")
    | _text("text")
    | _counts("tokens chars")
    | _reals("log_prob")
    | _of(pl.Boolean(), "is_answer is_picked is_picked_norm is_truncated"),
    "baselines": _text("evaluation_id baseline")
    | _reals("ppl bpb")
    | _counts("bytes compressed_bytes"),
    "temperatures": _text("evaluation_id")
    | _reals("temperature")
    | _counts("tokens")
    | _reals("nll entropy bpb")
    | _with_intervals("ppl entropy_ppl"),
    "costliest_tokens": _DOCUMENT
    | _text("domain")
    | _counts("position context token_id")
    | _text("text_before token top_token")
    | _reals("nll"),
}

OF_EVERY_RESULT = ("domains", "documents", "spans", "positions", "histogram")

PAIRED = (
    _counts("documents tokens bytes")
    | _reals("reference_ppl ppl reference_bpb bpb")
    | _with_intervals("ppl_ratio ppl_delta bpb_delta kld top1_agreement rms_dp")
    | _counts("confident_tokens")
    | _with_intervals("confident_flip_rate")
    | _reals("p_value")
    | _text("cluster_unit")
    | _counts("clusters")
)
_COMPARED_DOCUMENT = _text("comparison_id") | _counts("document") | _text("document_id domain")
_CHECK = _text("domain measure") | _reals("value low high limit") | _text("verdict")

COMPARISON_TABLES: dict[str, Columns] = {
    "comparisons": _text("comparison_id reference candidate corpus verdict")
    | PAIRED
    | _reals("kld_median kld_p99 kld_p999 kld_max")
    | _of(pl.List(pl.Struct(_CHECK)), "checks")
    | _counts("tokens_needed rank")
    | _of(pl.List(pl.Int64()), "tied_with")
    | _of(pl.Boolean(), "is_noise_floor")
    | _text("evaluation_id protocol engine dtype quantization")
    | _counts("context stride size")
    | _text("reference_id reference_protocol reference_engine reference_dtype")
    | _text("reference_quantization versions reference_versions")
    | _counts("reference_context reference_stride reference_size")
    | _of(pl.List(pl.String()), "notes")
    | _of(pl.Datetime("us", "UTC"), "created_at")
    | _reals("share_scored")
    | _OF_ANSWERS,
    "comparison_domains": _text("comparison_id domain") | PAIRED | _of(pl.Boolean(), "is_flagged"),
    "comparison_positions": _text("comparison_id") | _counts("context_from context_to") | PAIRED,
    "comparison_documents": _COMPARED_DOCUMENT
    | _counts("tokens bytes")
    | _reals("reference_nll nll ppl_ratio kld top1_agreement rms_dp weight"),
    "comparison_spans": _COMPARED_DOCUMENT
    | _counts("span tokens bytes flips")
    | _reals("reference_nll nll kld_sum dp_squared"),
    "worst_tokens": _COMPARED_DOCUMENT
    | _counts("position context token_id")
    | _text("text_before token reference_top_token top_token")
    | _reals("kld reference_nll nll reference_confidence"),
}

OF_EVERY_COMPARISON = tuple(COMPARISON_TABLES)[1:]

_MOMENT = pl.Datetime("us", "UTC")
_CUT = _text("corpus protocol") | _counts("context stride")

RUN_TABLES: dict[str, Columns] = {
    "runs": _text("run_id job host status error")
    | _of(_MOMENT, "started_at ended_at")
    | _counts("scored reused failed waiting compared regressions tokens")
    | _reals("tokens_per_second worker_hours")
    | _text("webhook")
    | _counts("tokens_reused"),
    "outcomes": _text("run_id evaluation_id model") | _CUT | _text("outcome reason"),
    "changes": _text("run_id evaluation_id model series")
    | _counts("step")
    | _of(_MOMENT, "listed_at")
    | _CUT
    | _text("against reference reference_id domain")
    | _with_intervals("ppl_ratio")
    | _reals("p_value")
    | _counts("clusters")
    | _of(pl.Boolean(), "is_overall is_regression")
    | _reals("share_scored")
    | _with_intervals("acc_delta")
    | _FLIPS
    | _reals("min_change"),
    "overlaps": _text("overlap_id corpus text_fingerprint train")
    | _counts("ngram document")
    | _text("document_id")
    | _counts("words")
    | _reals("share")
    | _text("duplicate_of")
    | _of(pl.Boolean(), "is_flagged"),
}

SCHEMAS = TABLES | COMPARISON_TABLES | RUN_TABLES

OF_EVERY_TASK = ("tasks", "task_domains", "choices")
OF_EVERY_SAMPLE = ("samples", "sample_groups")

# What is known of the columns that format 1 lacks. It had no samples.
_IN_FORMAT_1 = dict.fromkeys(["share_scored", "weight"], pl.lit(1.0)) | dict.fromkeys(
    ["ppl_corpus_low", "ppl_corpus_high"], pl.col("ppl")
)


def in_this_format(table: str, rows: pl.LazyFrame) -> pl.LazyFrame:
    """Rows with all the table's columns, of which those that their file lacked are null."""
    known = {n: pl.coalesce(n, v) for n, v in _IN_FORMAT_1.items() if n in SCHEMAS[table]}
    is_old = pl.col("share_scored").is_null() if "share_scored" in known else pl.lit(True)
    return rows.with_columns(**{n: pl.when(is_old).then(v).otherwise(n) for n, v in known.items()})


def _of_results(names: str) -> Columns:
    return {name: TABLES["results"][name] for name in names.split()}


# Views, which are not stored.
EARLIER: Columns = {"is_earlier_text": pl.Boolean()}
RESULTS_VIEW = SCHEMAS["results"] | EARLIER
LEADERBOARD = (
    _counts("board rank")
    | _of(pl.Boolean(), "is_tied")
    | _of_results("model corpus protocol context stride max_windows bpb bpb_low bpb_high")
    | _of_results("ppl ppl_low ppl_high tokenizer_fingerprint tokens engine dtype")
    | _of_results("series step tags evaluation_id share_scored")
    | EARLIER
    | _of_results("acc acc_low acc_high acc_norm answer_share chance")
)
WITHOUT_OVERLAPS = (
    _of_results("evaluation_id model corpus protocol context stride documents tokens")
    | _with_intervals("ppl bpb")
    | _counts("clean_documents clean_tokens")
    | _with_intervals("clean_ppl clean_bpb")
    | _of_results("share_scored")
    | EARLIER
)

_MOVED = _text("document_id domain") | _counts("bytes") | _reals("reference_bpb bpb bits_delta")
_FLIPPED = _text("document_id domain answer reference_picked picked") | _of(
    pl.Boolean(), "is_right"
)
_DOMAIN = _text("domain") | PAIRED | _of(pl.Boolean(), "is_flagged")
# What `compare` returns, which is not stored.
COMPARED = SCHEMAS["comparisons"] | {
    "domains": pl.List(pl.Struct(_DOMAIN)),
    "moved_most": pl.List(pl.Struct(_MOVED)),
    "flipped": pl.List(pl.Struct(_FLIPPED)),
    **_reals("reference_bytes_per_token bytes_per_token"),
}
