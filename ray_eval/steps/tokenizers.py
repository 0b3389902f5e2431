"""Gets each evaluation's tokenizer, from this machine's memory or else from Transformers."""

from functools import partial
from typing import NamedTuple

from ray_eval.core.errors import EvaluationError, summarize
from ray_eval.core.fingerprints import Memo
from ray_eval.corpus.characters import CharacterTable
from ray_eval.corpus.tokenizer import HeldTokenizer, Tokenizer
from ray_eval.corpus.tokens import CACHE_VERSION
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.sources import FolderSource, Source, templates_of
from ray_eval.models.tokenizers import load_tokenizer
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation


class _Wanted(NamedTuple):
    source: Source
    trust_remote_code: bool


def tokenizers_of(evaluations: list[Evaluation], context: Context) -> dict[str, Tokenizer | str]:
    """By evaluation id: its tokenizer, or else why that did not load."""
    context.progress.status("Loading tokenizers")
    found: dict[object, Tokenizer | str] = {}
    wanted: dict[Memo, _Wanted] = {}
    distinct: dict[Tokenizer | str, Tokenizer | str] = {}  # a fleet's copies of one are held once
    memos = {evaluation.id: _memo(evaluation) for evaluation in evaluations}
    for memo, evaluation in {memos[e.id]: e for e in evaluations}.items():
        if memo in context.tokenizers:
            continue
        if isinstance(source := evaluation.checkpoint.tokenizer, CharacterTable | HeldTokenizer):
            found[memo] = source.tokenizer()
        elif not context.stored.rescore and (remembered := memo.read()):
            found[memo] = distinct.setdefault(one := Tokenizer.from_json(remembered), one)
        else:
            wanted[memo] = _Wanted(source, evaluation.checkpoint.given.trust_remote_code)

    load_all = partial(_load_all, list(wanted.values()), context.cache)
    for memo, loaded in zip(wanted, context.executor.ask(load_all) if wanted else [], strict=True):
        found[memo] = distinct.setdefault(loaded, loaded)
        if isinstance(loaded, Tokenizer):
            memo.write(loaded.to_json())
    for tokenizer in set(found.values()):
        if isinstance(tokenizer, Tokenizer):
            context.store.keep_tokenizer(tokenizer)
    context.tokenizers.update(found)
    return {key: context.tokenizers[memo] for key, memo in memos.items()}


def _memo(evaluation: Evaluation) -> Memo:
    """Importing Transformers takes longer than tokenizing a small corpus."""
    checkpoint = evaluation.checkpoint
    how = (
        checkpoint.given.trust_remote_code,
        evaluation.versions,
        templates_of(checkpoint.tokenizer),
    )
    return Memo("tokenizers", [CACHE_VERSION, checkpoint.tokenizer.fingerprint, *how])


def _load_all(wanted: list[_Wanted], cache: CheckpointCache) -> list[Tokenizer | str]:
    distinct: dict[Tokenizer | str, Tokenizer | str] = {}
    return [distinct.setdefault(one, one) for one in map(partial(_load, cache), wanted)]


def _load(cache: CheckpointCache, wanted: _Wanted) -> Tokenizer | str:
    try:
        with cache.hold(wanted.source) as (name, revision):
            tokenizer = load_tokenizer(name, revision, wanted.trust_remote_code)
        if isinstance(wanted.source, FolderSource) and wanted.source.has_changed():
            raise EvaluationError("its files changed while the job ran. Run the job again.")
    except Exception as error:  # Transformers reports a broken file with errors of many types
        return summarize(error)
    return tokenizer
