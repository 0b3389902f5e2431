"""Ray tasks tokenize corpora and plan shards. The driver gets only descriptions back."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any, TypeVar

import ray

from ray_eval import shards
from ray_eval.assignment import Assignment
from ray_eval.choosing import versions_here
from ray_eval.cluster.context import Context
from ray_eval.cluster.resources import Needs
from ray_eval.cluster.visibility import Landmarks, check_visible
from ray_eval.corpus import pieces, selection, tokens
from ray_eval.corpus.characters import CharacterTable
from ray_eval.corpus.listing import CorpusFiles
from ray_eval.corpus.selection import Batch, Census
from ray_eval.corpus.tokenizer import Tokenizer, load_tokenizer
from ray_eval.corpus.tokens import Part, TokenizedCorpus
from ray_eval.errors import BrokenModel, EvaluationError, InputError, summarize
from ray_eval.evaluation import Evaluation
from ray_eval.files import patiently
from ray_eval.fingerprints import digest, remembered
from ray_eval.job import Corpus
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.sources import FolderSource, Source
from ray_eval.shards import Plan
from ray_eval.store.store import Store
from ray_eval.windows import Reading

T = TypeVar("T")

_CACHE_VERSION = 4
_PARTS_PER_PLAN = 64
ONE_CPU = Needs(cpus=1)
RETRIES = 10  # for lost nodes; an exception is not retried


def load_tokenizers(
    evaluations: list[Evaluation], context: Context
) -> tuple[dict[str, Tokenizer], dict[str, str]]:
    """By evaluation id: its tokenizer, or else why that did not load."""
    context.progress.status("Loading tokenizers")
    sources = {_tokenizer_key(e): e.checkpoint.tokenizer for e in evaluations}
    calls = [
        _load_tokenizer.remote(source, key[1], context.cache) for key, source in sources.items()
    ]
    distinct: dict[Tokenizer | str, Tokenizer | str] = {}  # a fleet's copies of one are held once
    loaded = (distinct.setdefault(one, one) for one in context.resources.gather(calls, ONE_CPU))
    by_source = dict(zip(sources, loaded, strict=True))
    for tokenizer in distinct:
        if isinstance(tokenizer, Tokenizer):
            context.store.keep_tokenizer(tokenizer)
    found = [(e.id, by_source[_tokenizer_key(e)]) for e in evaluations]
    return (
        {key: one for key, one in found if isinstance(one, Tokenizer)},
        {key: f"its tokenizer did not load: {one}" for key, one in found if isinstance(one, str)},
    )


def tokenize_corpora(
    evaluations: list[Evaluation], tokenizers: dict[str, Tokenizer], context: Context
) -> dict[str, TokenizedCorpus]:
    """By evaluation id, for those that have a tokenizer."""
    store, resources, progress = context.store, context.resources, context.progress
    evaluations = [evaluation for evaluation in evaluations if evaluation.id in tokenizers]
    keys = {}
    corpora: dict[str, TokenizedCorpus] = {}
    started: dict[str, tuple[CorpusFiles, Tokenizer, list[Any]]] = {}
    for evaluation in evaluations:
        tokenizer = tokenizers[evaluation.id]
        files, reading = evaluation.corpus, evaluation.windowing.rule.reading
        layout = _CACHE_VERSION, pieces.PIECE_BYTES, tokens.PART_CHARS
        reader = tokenizer.fingerprint, _template(evaluation, tokenizer), asdict(reading)
        key = digest([layout, files.fingerprint, reader])
        keys[evaluation.id] = key
        if key not in corpora and key not in started:
            if cached := store.load_corpus(key):
                corpora[key] = cached
            else:
                started[key] = files, tokenizer, _start(key, files, reading, tokenizer, context)

    for key, (files, tokenizer, calls) in started.items():
        parts: list[Part] = []
        progress.status(f"Tokenizing {files.name}")
        for done, more in enumerate(resources.gather(calls, ONE_CPU), start=1):
            parts += more
            progress.status(f"Tokenizing {files.name}: {done / len(calls):.0%}")
        if files.has_changed():
            raise InputError(f"{files.location} changed while it was read. Run the job again.")
        specials = tokens.specials_for(files.given, tokenizer)
        corpora[key] = TokenizedCorpus(key, tokenizer.fingerprint, specials, tuple(parts))
        store.save_corpus(corpora[key])

    for evaluation in evaluations:
        _check_text(evaluation, corpora[keys[evaluation.id]])
    return {evaluation_id: corpora[key] for evaluation_id, key in keys.items()}


def plan_shards(work: list[tuple[Evaluation, Assignment]], context: Context) -> list[Plan]:
    """A plan for each. Checkpoints of one shape and tokenizer share theirs."""
    context.progress.status("Planning")
    keys = [(a.corpus.key, a.windowing, a.shard_tokens) for _, a in work]
    calls = {}
    for key, (_, assignment) in dict(zip(keys, work, strict=True)).items():
        shared, parts = ray.put(assignment), range(len(assignment.corpus.parts))
        step = len(parts) if assignment.windowing.max_windows else _PARTS_PER_PLAN
        calls[key] = [
            _plan.remote(context.landmarks, context.store, shared, parts[at : at + step])
            for at in parts[::step]
        ]
    plans = {
        key: shards.merge(list(context.resources.gather(c, ONE_CPU))) for key, c in calls.items()
    }
    for key, (evaluation, assignment) in zip(keys, work, strict=True):
        if not plans[key].shards:
            raise InputError(
                f"{evaluation}: {assignment.corpus.tokens:,} token(s) leave nothing to score at a "
                f"context of {evaluation.windowing.context}. Give more text, or use a shorter "
                "context or another protocol."
            )
    return [plans[key] for key in keys]


def _tokenizer_key(evaluation: Evaluation) -> tuple[str, bool]:
    checkpoint = evaluation.checkpoint
    return checkpoint.tokenizer.fingerprint, checkpoint.given.trust_remote_code


def _template(evaluation: Evaluation, tokenizer: Tokenizer) -> dict[str, Any] | None:
    """The chat template, if the corpus needs it."""
    if not evaluation.corpus.given.messages_field:
        return None
    if not tokenizer.chat_template:
        raise InputError(
            f"{evaluation.corpus.name} holds chats, and {evaluation.checkpoint.name} has no chat "
            "template. Name a tokenizer that has one with --tokenizer, or give plain text."
        )
    return asdict(tokenizer.chat_template)


def _start(
    key: str, files: CorpusFiles, reading: Reading, tokenizer: Tokenizer, context: Context
) -> list[Any]:
    shared = context.landmarks, context.store, ray.put(files.given)
    how, batches = (key, reading, ray.put(tokenizer)), batches_of(files, reading, context)
    return [_tokenize.remote(*shared, batch, number, *how) for number, batch in enumerate(batches)]


def batches_of(files: CorpusFiles, reading: Reading, context: Context) -> list[Batch]:
    """A corpus as tasks read it, with its sample drawn."""
    corpus = files.given
    batches = [Batch(some) for some in pieces.batches(files.files, corpus)]
    if reading.is_one_document or corpus.max_documents:  # these must be read in order
        batches = [Batch([piece for batch in batches for piece in batch.pieces])]

    def count_all(some: list[Batch]) -> Iterator[Census]:
        context.progress.status(f"Counting the documents of {files.name}")
        shared = context.landmarks, context.store, ray.put(corpus)
        return context.resources.gather([_count.remote(*shared, one) for one in some], ONE_CPU)

    return selection.settle(batches, corpus, count_all)


def _check_text(evaluation: Evaluation, corpus: TokenizedCorpus) -> None:
    if not corpus.tokens:
        skips = corpus.skipped().items()
        why = (
            f"{n:,} {key.partition('_')[2].replace('skipped', 'empty')}" for key, n in skips if n
        )
        raise InputError(
            f"{evaluation.corpus.location} has no text to score (records: {', '.join(why) or 0}). "
            "Check the file, its text field and the selection."
        )


def check_vocabulary(evaluation: Evaluation, corpus: TokenizedCorpus) -> None:
    checkpoint, prefix = evaluation.checkpoint, evaluation.windowing.prefix(corpus.specials) or 0
    highest = max(prefix, *(part.highest_id for part in corpus.parts))
    if checkpoint.vocabulary and highest >= checkpoint.vocabulary:
        raise BrokenModel(
            f"{checkpoint.name} knows {checkpoint.vocabulary} tokens, but its tokenizer gives the "
            f"id {highest}. Name the right one with the model's 'tokenizer' key."
        )


@ray.remote(max_retries=RETRIES)
def _load_tokenizer(
    source: Source | CharacterTable, trust_remote_code: bool, cache: CheckpointCache
) -> Tokenizer | str:
    if isinstance(source, CharacterTable):
        return source.tokenizer()

    def load() -> str:
        with cache.hold(source) as (name, revision):
            tokenizer = load_tokenizer(name, revision, trust_remote_code)
        if isinstance(source, FolderSource) and source.has_changed():
            raise EvaluationError("its files changed while the job ran. Run the job again.")
        return tokenizer.to_json()

    # Remembered, since importing Transformers takes longer than tokenizing a small corpus.
    key = [_CACHE_VERSION, source.fingerprint, trust_remote_code, versions_here()["torch"]]
    try:
        return Tokenizer.from_json(remembered("tokenizers", key, load))
    except Exception as error:  # Transformers reports a broken file with errors of many types
        return summarize(error)


@ray.remote(max_retries=RETRIES)
def _count(landmarks: Landmarks, store: Store, corpus: Corpus, batch: Batch) -> Census:
    return read_patiently(landmarks, store, batch, lambda: selection.count(batch, corpus))


@ray.remote(max_retries=RETRIES)
def _tokenize(
    landmarks: Landmarks,
    store: Store,
    corpus: Corpus,
    batch: Batch,
    number: int,
    key: str,
    reading: Reading,
    tokenizer: Tokenizer,
) -> list[Part]:
    def write() -> list[Part]:
        return tokens.write_parts(store.part_writer(key, number), batch, corpus, reading, tokenizer)

    return read_patiently(landmarks, store, batch, write)


def read_patiently(landmarks: Landmarks, store: Store, batch: Batch, read: Callable[[], T]) -> T:
    file = batch.pieces[0].file
    check_visible(landmarks | {file.location: (file.location, file.size)})
    return patiently(read, 0 if file.location.is_local else store.patience)


@ray.remote(max_retries=RETRIES)
def _plan(landmarks: Landmarks, store: Store, assignment: Assignment, parts: range) -> Plan:
    check_visible(landmarks)
    corpus = assignment.corpus
    outlines = ((part, store.read_outline(corpus, part)) for part in parts)
    return shards.plan_parts(corpus, outlines, assignment.windowing, assignment.shard_tokens)
