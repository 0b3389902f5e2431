"""Gets each evaluation's tokenizer, from this machine's cache or else from its model's files."""

from functools import partial
from typing import NamedTuple

from ray_eval.core.errors import EvaluationError, summarize
from ray_eval.core.fingerprints import Memo
from ray_eval.corpus.tokenizer import CharacterTable, HeldTokenizer, Tokenizer
from ray_eval.corpus.tokens import CACHE_VERSION
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.sources import FolderSource, Source, templates_of
from ray_eval.models.tokenizers import load_llama_cpp_tokenizer, load_tokenizer
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation

Loaded = Tokenizer | str
"""A tokenizer, or the reason why it did not load."""


class _Request(NamedTuple):
    source: Source
    trust_remote_code: bool
    is_on_llama_cpp: bool


def tokenizers_of(evaluations: list[Evaluation], context: Context) -> dict[str, Loaded]:
    """Returns the tokenizer of each evaluation, by its id."""
    context.progress.status("Loading tokenizers")
    memos = {evaluation.id: _memo(evaluation.reader) for evaluation in evaluations}
    missing = {memos[e.id]: e.reader for e in evaluations if memos[e.id] not in context.tokenizers}

    found: dict[object, Loaded] = {}
    distinct: dict[Loaded, Loaded] = {}  # A fleet's equal tokenizers are held once.
    requests = {}
    for memo, evaluation in missing.items():
        source = evaluation.checkpoint.tokenizer
        if isinstance(source, CharacterTable | HeldTokenizer):
            found[memo] = source.tokenizer()
            continue
        cached = None if context.stored.rescore else memo.read()
        if cached:
            tokenizer = Tokenizer.from_json(cached)
            found[memo] = distinct.setdefault(tokenizer, tokenizer)
        else:
            trusts_code = evaluation.checkpoint.given.trust_remote_code
            requests[memo] = _Request(source, trusts_code, evaluation.has_llama_cpp_tokenizer)

    if requests:
        answers = context.executor.ask(partial(_load_all, list(requests.values()), context.cache))
        for memo, loaded in zip(requests, answers, strict=True):
            found[memo] = distinct.setdefault(loaded, loaded)
            if isinstance(loaded, Tokenizer):
                memo.write(loaded.to_json())

    for loaded in set(found.values()):
        if isinstance(loaded, Tokenizer):
            context.store.keep_tokenizer(loaded)
    context.tokenizers.update(found)
    return {evaluation_id: context.tokenizers[memo] for evaluation_id, memo in memos.items()}


def _memo(evaluation: Evaluation) -> Memo:
    """Returns its tokenizer's entry in the cache, which saves the slow import of Transformers."""
    checkpoint = evaluation.checkpoint
    key = [
        CACHE_VERSION,
        checkpoint.tokenizer.fingerprint,
        checkpoint.given.trust_remote_code,
        evaluation.versions,
        evaluation.has_llama_cpp_tokenizer,
        templates_of(checkpoint.tokenizer),
    ]
    return Memo("tokenizers", key)


def _load_all(requests: list[_Request], cache: CheckpointCache) -> list[Loaded]:
    distinct: dict[Loaded, Loaded] = {}
    answers = []
    for request in requests:
        loaded = _load(request, cache)
        answers.append(distinct.setdefault(loaded, loaded))
    return answers


def _load(request: _Request, cache: CheckpointCache) -> Loaded:
    try:
        with cache.hold(request.source) as (name, revision):
            if request.is_on_llama_cpp:
                tokenizer = load_llama_cpp_tokenizer(name)
            else:
                tokenizer = load_tokenizer(name, revision, request.trust_remote_code)
        if isinstance(request.source, FolderSource) and request.source.has_changed():
            raise EvaluationError("its files changed while the job ran. Run the job again.")
    except Exception as error:  # Transformers reports a broken file with errors of many types.
        return summarize(error)
    return tokenizer
