"""Scores a list of texts with the loop that scores any job, on a store in memory."""

import os
from collections.abc import Iterable, Mapping, Set
from contextlib import closing
from dataclasses import replace
from typing import Any

import polars as pl
from torch import nn

from ray_eval.analysis.document_scores import with_measures
from ray_eval.analysis.tables import vocabularies
from ray_eval.core.errors import EvaluationError, InputError, NothingToScore
from ray_eval.core.files import InMemory
from ray_eval.core.progress import Progress, QuietProgress
from ray_eval.corpus.listing import find_corpus, refusing_unreadable
from ray_eval.engines.isolation import keeping_random_state
from ray_eval.engines.live.borrowing import borrowed
from ray_eval.engines.live.ranks import Ranks
from ray_eval.executors.local import LocalExecutor
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.finding import find_checkpoint
from ray_eval.models.live import Series, given_tokenizer
from ray_eval.models.patterns import is_glob
from ray_eval.report.warnings import doubts_about
from ray_eval.spec.job import Job, is_served, settings_of
from ray_eval.spec.job_file import make_job
from ray_eval.spec.windows import RULES
from ray_eval.steps.context import Context
from ray_eval.steps.engine_choice import asked_dtype, asked_engine, choose_engines
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.in_memory import written_to
from ray_eval.steps.loop import score_missing
from ray_eval.steps.resolve import windowings_of
from ray_eval.steps.stored import Stored
from ray_eval.store.records import Result
from ray_eval.store.scanning import scan
from ray_eval.store.store import Store
from ray_eval.training.live_job import LiveJob

_COLUMNS = {"nll": float, "tokens": int, "bytes": int, "ppl": float, "bpb": float}
_BY_TOKEN = {"token_id": list[int], "token_text": list[str], "token_nll": list[float]}
_MISSING = ("None", "nan", "<NA>")  # how Python, numpy and pandas print a missing value


def score(
    model: nn.Module | str | os.PathLike[str],
    texts: Iterable[str | None],
    tokenizer: Any = None,
    *,
    keep_tokens: bool = False,
    protocol: str = "sliding",
    context: int | None = None,
    stride: int | None = None,
) -> pl.DataFrame:
    """Returns a row for each text, in order: `nll`, `tokens`, `bytes`, `ppl` and `bpb`.

    `model` is a module, which is left as it was, or a model's name or path. `tokenizer` is as the
    `Evaluator`'s, and by default the model's own. `keep_tokens` adds the lists `token_id`,
    `token_text` and `token_nll`. A text with nothing to score has 0 tokens, and a null loss.
    """
    is_module = isinstance(model, nn.Module)
    if not (is_module or isinstance(model, str | os.PathLike)):
        raise InputError(
            f"The model is a {type(model).__name__}. Give a torch.nn.Module, a name or a path."
        )
    listed = _listed(texts)
    keys = {
        "models": {"source": "the module", "series": "the module"} if is_module else model,
        # A corpus has at least one record.
        "corpora": {"source": pl.DataFrame({"text": listed or [""]}), "name": "texts"},
        "protocols": {"name": protocol, "context": context, "stride": stride},
    }
    job = make_job(keys | {"keep_tokens": keep_tokens, "engine": "torch"})
    _check_protocol(job)

    progress = QuietProgress()
    columns = _COLUMNS | _BY_TOKEN if keep_tokens else _COLUMNS
    try:
        if isinstance(model, nn.Module):
            store, result = _score_module(model, tokenizer, job, progress)
        else:
            store, result = _score_named(tokenizer, job, progress)
    except NothingToScore:
        scored = pl.DataFrame(schema=columns | {"document": int})
    else:
        if result.tokens_left_out > result.documents:  # a first token may have nothing before it
            progress.note(f"Warning: {protocol} leaves {result.tokens_left_out:,} tokens unscored.")
        for doubt in doubts_about(result):
            progress.note(f"Warning: {job.models[0].source}: {doubt}")
        scored = _documents(store, result)

    every = pl.select(document=pl.int_range(len(listed)))
    rows = every.join(scored, "document", "left", maintain_order="left").select(*columns)
    if keep_tokens:
        rows = rows.with_columns(pl.col(*_BY_TOKEN).fill_null([]))
    return rows.with_columns(pl.col("tokens", "bytes").fill_null(0))


def _listed(texts: Any) -> list[str]:
    """Returns them as strings. A missing one becomes empty."""
    kind = type(texts).__name__
    if isinstance(texts, str):
        raise InputError("`texts` is one string. Put it in a list.")
    if hasattr(type(texts), "columns") or hasattr(type(texts), "column_names"):
        raise InputError(f'`texts` is a {kind}. Give one of its columns, such as table["text"].')
    if isinstance(texts, bytes | Mapping | Set) or not isinstance(texts, Iterable):
        raise InputError(f"`texts` is a {kind}. Give a list of strings.")
    listed = []
    for number, text in enumerate(texts.to_pylist() if hasattr(texts, "to_pylist") else texts):
        if not isinstance(text, str):
            if str(text) not in _MISSING:
                raise InputError(f"texts[{number}] has the type {type(text).__name__}. Give str.")
            text = ""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"texts[{number}] holds half of a character. Fix it.") from None
        listed.append(str(text))
    return listed


def _check_protocol(job: Job) -> None:
    (protocol,) = job.protocols
    if RULES[protocol.name].reading.join != "none":
        raise InputError(
            f"{protocol.name} would concatenate the texts. Use a protocol that keeps them apart, "
            "such as sliding."
        )
    if len(settings_of(protocol)) > 1:
        raise InputError("Each text gets one score. Give one context and one stride.")


def _score_module(
    model: nn.Module, tokenizer: Any, job: Job, progress: Progress
) -> tuple[Store, Result]:
    with borrowed(model) as module:
        if tokenizer is None:
            tokenizer = getattr(module, "name_or_path", None)
            if not tokenizer:
                raise InputError(
                    "The module does not say what its tokenizer is. Give `tokenizer`: one of "
                    "Transformers, the name or folder of one, or a list of characters."
                )
            # A module that was built from another model's config has that model's name.
            progress.note(f"Using the tokenizer of {tokenizer}, since none was given.")
        live_job = LiveJob(job, Series(job.models[0], given_tokenizer(tokenizer)), progress, None)
        (live,) = live_job.score(module, None, Ranks(False))
    return live.store, replace(live.result(), evaluation_id=live.provisional_id)


def _score_named(tokenizer: Any, job: Job, progress: Progress) -> tuple[Store, Result]:
    (model,) = job.models
    if is_served(model) or is_glob(model.source):
        raise InputError("`score` loads one model. For a server or a glob, use `run`.")
    if isinstance(tokenizer, str | os.PathLike):
        model = model.model_copy(update={"tokenizer": os.fspath(tokenizer)})
    store = Store(InMemory())
    cache = CheckpointCache(job.checkpoint_cache_gb, job.patience)
    with refusing_unreadable(), keeping_random_state(()):
        corpus = find_corpus(*written_to(store, job.corpora[0]))
        checkpoint = find_checkpoint(model, cache, lambda name: store.root / name)
        if tokenizer is not None and not model.tokenizer:
            checkpoint = replace(checkpoint, tokenizer=given_tokenizer(tokenizer))
    (windowing,) = windowings_of(job, corpus, checkpoint)
    engine, dtype = asked_engine(checkpoint, job), asked_dtype(checkpoint, job)
    with closing(LocalExecutor(job, store, cache, progress, verbose=False)) as executor:
        context = Context(job, store, cache, Stored(job, store, False), executor, progress)
        chosen = choose_engines([Evaluation(checkpoint, corpus, windowing, engine, dtype)], context)
        outcomes = score_missing(chosen, context)
    if outcomes.messages:
        raise EvaluationError("\n".join(outcomes.messages))
    return store, store.list_under(chosen[0].id, chosen[0].names())


def _documents(store: Store, result: Result) -> pl.DataFrame:
    key = result.evaluation_id
    documents = with_measures(store.read_table("documents", key), not result.is_withheld)
    if not result.has_tokens:
        return documents
    texts = vocabularies({result.tokenizer_fingerprint}, store)
    tokens = scan(store, "tokens", key).join(texts, "token_id", "left").sort("document", "position")
    lists = tokens.group_by("document").agg("token_id", token_text="text", token_nll="nll")
    return documents.join(lists.collect(), "document")
