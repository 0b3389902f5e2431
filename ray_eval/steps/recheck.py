"""Results of format 1 are checked once for the faults that were corrected after it.

One that is wrong is withdrawn, and so scored again. Any other only gets its counts of lost bytes.
"""

import contextlib
import json

import huggingface_hub

from ray_eval.corpus.documents import domain_named
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.engines import unused_weights
from ray_eval.models.sources import FolderSource, HubSource, snapshot_of
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.prepare import prepare
from ray_eval.store.files import StoreError
from ray_eval.store.store import Row, Store


def recheck(evaluations: list[Evaluation], context: Context, *, writes: bool = True) -> None:
    store, unchecked = context.store, context.stored.unchecked(evaluations)
    prepared = prepare(unchecked, context)
    for evaluation in (e for e in unchecked if e.id in prepared.corpora):
        result, corpus = context.stored.result(evaluation), prepared.corpora[evaluation.id]
        fault = _of_model(evaluation) or _of_text(
            evaluation, result, corpus, prepared.tokenizers[evaluation.id], store
        )
        result |= corpus.unread() | {"withdrawn": fault}  # which `context.stored` holds too
        if fault:
            context.progress.note(f"The stored result of {evaluation} is wrong: {fault}.")
        if fault and writes:
            store.drop_dependents(evaluation.id)
            context.stored.forget_comparisons()
        if writes:
            store.write_result(result)


def _of_model(evaluation: Evaluation) -> str | None:
    checkpoint, weights = evaluation.checkpoint, evaluation.checkpoint.weights
    if evaluation.crosses_dynamic_rope:
        return "its dynamic rotary scaling was turned off"
    names: list[str] = []
    if isinstance(weights, HubSource):
        names = _names_on_hub(weights)
    elif isinstance(weights, FolderSource) and not (weights.file or checkpoint.own):
        names = unused_weights.names_in(weights.folder)
    try:
        unused_weights.check_files(
            names, checkpoint.config, evaluation.options, checkpoint.unused_weights
        )
    except ValueError:
        return "some of its weights were left out"
    return None


def _names_on_hub(weights: HubSource) -> list[str]:
    """A cluster's driver has not downloaded them."""
    if (folder := snapshot_of(weights)) and (names := unused_weights.names_in(folder)):
        return names
    with contextlib.suppress(Exception):  # it has no safetensors, or the hub is unreachable
        repository, commit = weights.repository, weights.fingerprint
        files = huggingface_hub.list_repo_files(repository, revision=commit)
        found = huggingface_hub.get_safetensors_metadata(repository, revision=commit)
        return [*files, *found.weight_map]
    return []


def _of_text(
    evaluation: Evaluation, result: Row, corpus: TokenizedCorpus, tokenizer: Tokenizer, store: Store
) -> str | None:
    if corpus.is_too_lossy(evaluation.windowing):
        return "its tokenizer loses text"
    if any(part.tool_chats for part in corpus.parts):
        return "chats with tools were rendered by the wrong template"
    try:
        then = json.loads(store.tokenizer(result["tokenizer_fingerprint"]).definition)
        domains = store.read_table("domains", evaluation.id)["domain"]
    except StoreError:
        return "some of its files are missing or damaged"
    if then["model"].get("dropout"):
        return "its tokenizer dropped merges at random"
    targets, size = (sum(getattr(p, name) for p in corpus.parts) for name in ("targets", "bytes"))
    is_same = result["tokens"] + result["tokens_left_out"] == targets
    is_same &= bool(result["tokens_left_out"]) or result["bytes"] == size
    if not is_same or any(domain != domain_named(domain) for domain in domains):
        return "its corpus was misread"
    return None
