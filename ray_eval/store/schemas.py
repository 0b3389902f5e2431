"""The tables' columns. docs/tables.md says what each means.

Polars refuses a folder of mixed schemas, so any change here needs a new format, in formats.py.
"""

import polars as pl

from ray_eval.store.columns import Columns, counts, flags, intervals, reals, text
from ray_eval.store.records import (
    Answers,
    Change,
    Comparison,
    Emitted,
    Member,
    Metric,
    Outcome,
    Paired,
    Result,
    Run,
    TemplateCheck,
)


def _of_results(names: str) -> Columns:
    columns = Result.columns()
    return {name: columns[name] for name in names.split()}


_DOMAIN_MEASURES = _of_results(
    "documents tokens bytes chars words nll nll_se nll_se_iid ppl ppl_low ppl_high bits_per_token "
    "bpb bpb_low bpb_high bpc word_ppl cluster_unit clusters nll_std tokens_needed "
    "tokens_needed_iid share_scored ppl_corpus_low ppl_corpus_high"
)
_DOCUMENT = text("evaluation_id") | counts("document") | text("document_id")
_EMITTED = counts(
    "emitted_tokens content_tokens reasoning_tokens tool_call_tokens end_of_turn_tokens "
    "markup_tokens"
) | reals("emitted_nll content_nll reasoning_nll tool_call_nll end_of_turn_nll markup_nll")

TABLES: dict[str, Columns] = {
    "results": Result.columns(),
    "domains": text("evaluation_id domain") | _DOMAIN_MEASURES | Emitted.columns(),
    "documents": _DOCUMENT
    | text("domain")
    | counts("tokens bytes chars words tokens_left_out")
    | reals("nll")
    | {"text_hash": pl.UInt64()}
    | _EMITTED,
    "spans": _DOCUMENT | counts("span tokens bytes") | reals("nll") | _EMITTED,
    "samples": _DOCUMENT | reals("weight"),
    "sample_groups": text("evaluation_id") | counts("group bytes") | reals("nll"),
    "positions": text("evaluation_id")
    | counts("context_from context_to documents tokens")
    | reals("nll"),
    "histogram": text("evaluation_id") | reals("nll_from nll_to") | counts("tokens"),
    "tokens": _DOCUMENT | counts("position token_id context bytes") | reals("nll"),
    "tasks": text("evaluation_id") | Answers.columns() | counts("shots"),
    "task_domains": text("evaluation_id domain") | Answers.columns(),
    "choices": _DOCUMENT
    | text("domain")
    | counts("choice")
    | text("text")
    | counts("tokens chars")
    | reals("log_prob")
    | flags("is_answer is_picked is_picked_norm is_truncated"),
    "metrics": text("evaluation_id task")
    | Metric.columns()
    | counts("questions")
    | flags("is_overall"),
    "question_metrics": _DOCUMENT | text("domain metric") | reals("value"),
    "baselines": text("evaluation_id baseline")
    | reals("ppl bpb")
    | counts("bytes compressed_bytes"),
    "temperatures": text("evaluation_id")
    | reals("temperature")
    | counts("tokens")
    | reals("nll entropy bpb")
    | intervals("ppl entropy_ppl"),
    "costliest_tokens": _DOCUMENT
    | text("domain")
    | counts("position context token_id")
    | text("text_before token top_token")
    | reals("nll"),
}

# Only chats have these columns. They are written as null for any other text.
OF_CHATS = Emitted.columns() | _EMITTED

OF_EVERY_RESULT = ("domains", "documents", "spans", "positions", "histogram")
OF_EVERY_TASK = ("tasks", "task_domains", "choices")
OF_LM_EVAL = ("metrics", "question_metrics")
OF_EVERY_SAMPLE = ("samples", "sample_groups")

PAIRED = Paired.columns()
_COMPARED_DOCUMENT = text("comparison_id") | counts("document") | text("document_id domain")

COMPARISON_TABLES: dict[str, Columns] = {
    "comparisons": Comparison.columns(),
    "comparison_domains": text("comparison_id domain") | PAIRED | flags("is_flagged"),
    "comparison_positions": text("comparison_id") | counts("context_from context_to") | PAIRED,
    "comparison_documents": _COMPARED_DOCUMENT
    | counts("tokens bytes")
    | reals("reference_nll nll ppl_ratio kld top1_agreement rms_dp weight"),
    "comparison_spans": _COMPARED_DOCUMENT
    | counts("span tokens bytes flips")
    | reals("reference_nll nll kld_sum dp_squared"),
    "worst_tokens": _COMPARED_DOCUMENT
    | counts("position context token_id")
    | text("text_before token reference_top_token top_token")
    | reals("kld reference_nll nll reference_confidence"),
}
OF_EVERY_COMPARISON = tuple(COMPARISON_TABLES)[1:]

# Only a server's comparison has these. They are written after its row, and before its verdict.
COMPARISON_TABLES |= {
    "generated_tokens": _COMPARED_DOCUMENT
    | counts("prompt position context token_id")
    | text("text_before token")
    | reals("reference_nll nll sampled_kld"),
    "template_checks": text("comparison_id") | TemplateCheck.columns(),
}

RUN_TABLES: dict[str, Columns] = {
    "runs": Run.columns(),
    "outcomes": Outcome.columns(),
    "changes": Change.columns(),
    "suite_members": text("suite_id suite") | Member.columns(),
    "overlaps": text("overlap_id corpus text_fingerprint train")
    | counts("ngram document")
    | text("document_id")
    | counts("words")
    | reals("share")
    | text("duplicate_of")
    | flags("is_flagged"),
}

# All results on a corpus share these.
CORPUS_TABLES: dict[str, Columns] = {
    "records": text("records_id")
    | counts("document")
    | text("document_id domain")
    | counts("file_number row")
    | text("skipped"),
    "corpus_files": text("corpus_fingerprint corpus")
    | counts("file_number")
    | text("file checksum")
    | {"found_at": pl.Datetime("us", "UTC")},
}

SCHEMAS = TABLES | COMPARISON_TABLES | RUN_TABLES | CORPUS_TABLES

# Views, which are not stored.
EARLIER = flags("is_earlier_text")
RESULTS_VIEW = SCHEMAS["results"] | EARLIER
LEADERBOARD = (
    counts("board rank")
    | flags("is_tied")
    | _of_results("model corpus protocol context stride max_windows bpb bpb_low bpb_high")
    | _of_results("ppl ppl_low ppl_high tokenizer_fingerprint tokens engine dtype")
    | _of_results("series step tags evaluation_id share_scored")
    | EARLIER
    | _of_results("acc acc_low acc_high acc_norm answer_share chance outdated")
    | _of_results("corpus_source max_documents corpus_options engine_options recipe parameters")
)
SUITES = (
    counts("board rank")
    | flags("is_tied")
    | text("model suite")
    | intervals("score")
    | dict.fromkeys(["members", "missing", "member_ids"], pl.List(pl.String()))
    | _of_results("recipe series step tags parameters protocol context stride engine dtype")
    | _of_results("evaluation_id share_scored metrics")
)
WITHOUT_OVERLAPS = (
    _of_results("evaluation_id model corpus protocol context stride documents tokens")
    | intervals("ppl bpb")
    | counts("clean_documents clean_tokens")
    | intervals("clean_ppl clean_bpb")
    | _of_results("share_scored")
    | EARLIER
)
DOCUMENT_SCORES = (
    text("model corpus file")
    | counts("row")
    | text("document_id domain skipped")
    | counts("tokens bytes")
    | reals("nll ppl bpb")
    | counts("tokens_left_out document")
    | _of_results("evaluation_id protocol context outdated")
    | EARLIER
)
