"""The tables' columns. docs/tables.md says what each means.

Polars refuses a folder of mixed schemas, so any change here needs a new format version and a
migration of the stored files.
"""

import polars as pl

FORMAT_VERSION = 1

Columns = dict[str, pl.DataType]


def _of(dtype: pl.DataType, names: str) -> Columns:
    return dict.fromkeys(names.split(), dtype)


def _text(names: str) -> Columns:
    return _of(pl.String(), names)


def _counts(names: str) -> Columns:
    return _of(pl.Int64(), names)


def _reals(names: str) -> Columns:
    return _of(pl.Float64(), names)


_MEASURES = (
    _counts("documents tokens bytes chars words")
    | _reals("nll nll_se nll_se_iid ppl ppl_low ppl_high bits_per_token")
    | _reals("bpb bpb_low bpb_high bpc word_ppl")
    | _text("cluster_unit")
    | _counts("clusters")
)
_DOCUMENT = _text("evaluation_id") | _counts("document") | _text("document_id")

TABLES: dict[str, Columns] = {
    "results": _text("evaluation_id model corpus protocol")
    | _counts("context stride")
    | _text("engine dtype")
    | _MEASURES
    | _reals("macro_ppl macro_bpb")
    | _counts("windows documents_skipped tokens_left_out")
    | _reals("full_context_share")
    | _text("corpus_source corpus_fingerprint text_field id_field domain_field")
    | _counts("max_documents max_windows")
    | _text("join")
    | _counts("prefix_token")
    | _text("tokenizer tokenizer_revision tokenizer_fingerprint model_source revision")
    | _text("quantization engine_options method versions hardware")
    | _of(pl.Boolean(), "trust_remote_code has_tokens")
    | _reals("worker_seconds")
    | _of(pl.Datetime("us", "UTC"), "created_at"),
    "domains": _text("evaluation_id domain") | _MEASURES,
    "documents": _DOCUMENT
    | _text("domain")
    | _counts("tokens bytes chars words tokens_left_out")
    | _reals("nll"),
    "spans": _DOCUMENT | _counts("span tokens bytes") | _reals("nll"),
    "positions": _text("evaluation_id")
    | _counts("context_from context_to documents tokens")
    | _reals("nll"),
    "histogram": _text("evaluation_id") | _reals("nll_from nll_to") | _counts("tokens"),
    "tokens": _DOCUMENT | _counts("position token_id context bytes") | _reals("nll"),
}
