"""Files become token ids in the store. The driver gets only descriptions back."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from ray_eval.core.errors import BrokenModel, InputError
from ray_eval.core.fingerprints import digest
from ray_eval.corpus import pieces, selection, tokens
from ray_eval.corpus.listing import CorpusFiles
from ray_eval.corpus.pretokenized import MOST_UNLIKE
from ray_eval.corpus.selection import Batch, Census
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.corpus.tokens import Part, TokenizedCorpus
from ray_eval.spec.job import Corpus
from ray_eval.spec.windows import Reading
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.tokenizers import tokenizers_of
from ray_eval.store.corpora import load_corpus, note_progress, part_writer, progress_of, save_corpus
from ray_eval.store.store import Store


class Prepared(NamedTuple):
    """All by evaluation id."""

    tokenizers: dict[str, Tokenizer]
    corpora: dict[str, TokenizedCorpus]
    failures: dict[str, str]


def prepare(evaluations: list[Evaluation], context: Context) -> Prepared:
    """Models that share a tokenizer share their tokenized corpora."""
    loaded = tokenizers_of(evaluations, context)
    tokenizers = {key: one for key, one in loaded.items() if isinstance(one, Tokenizer)}
    failures = {k: f"its tokenizer did not load: {loaded[k]}" for k in loaded.keys() - tokenizers}
    usable = [evaluation for evaluation in evaluations if evaluation.id in tokenizers]
    keys = {e.id: _corpus_key(e, tokenizers[e.id]) for e in usable}
    _tokenize_all({keys[e.id]: (e, tokenizers[e.id]) for e in usable}, context)

    corpora = {}
    for evaluation in usable:
        _check_text(evaluation, corpus := context.corpora[keys[evaluation.id]])
        if (unlike := max(part.ids_unlike for part in corpus.parts)) > MOST_UNLIKE:
            context.progress.note(
                f"Warning: {evaluation.corpus.name} seems to hold another tokenizer's ids, which "
                f"would make its results meaningless. {unlike:.0%} of a sample are not what the "
                "model's tokenizer makes of the text that they encode.",
                once=True,
            )
        try:
            _check_vocabulary(evaluation, corpus)
            corpora[evaluation.id] = corpus
        except BrokenModel as error:
            if len(context.limits) == 1 or context.job.gate:
                raise
            failures[evaluation.id] = str(error)
    return Prepared(tokenizers, corpora, failures)


def batches_of(files: CorpusFiles, reading: Reading, context: Context) -> list[Batch]:
    """A corpus as tasks read it, with its sample drawn."""
    corpus = files.given
    batches = [Batch(some) for some in pieces.batches(files.files, corpus)]
    if reading.is_one_document or corpus.max_documents:  # these must be read in order
        batches = [Batch([piece for batch in batches for piece in batch.pieces])]

    def count_all(some: list[Batch]) -> Iterator[Census]:
        context.progress.status(f"Counting the documents of {files.name}")
        return context.executor.map(partial(_count, corpus, context.store.patience), some)

    return selection.settle(batches, corpus, count_all)


def _corpus_key(evaluation: Evaluation, tokenizer: Tokenizer) -> str:
    layout = tokens.CACHE_VERSION, pieces.PIECE_BYTES, tokens.PART_CHARS
    reading = asdict(evaluation.windowing.rule.reading)
    reader = tokenizer.fingerprint, _template(evaluation, tokenizer), reading
    return digest([layout, evaluation.corpus.fingerprint, reader])


def _tokenize_all(wanted: dict[str, tuple[Evaluation, Tokenizer]], context: Context) -> None:
    """Leaves each in `context.corpora`. All are begun before any is waited for."""
    store, started = context.store, {}
    for key, (evaluation, tokenizer) in wanted.items():
        if key in context.corpora:
            continue
        if not context.stored.rescore and (cached := load_corpus(store, key)):
            context.corpora[key] = cached
            continue
        files, reading = evaluation.corpus, evaluation.windowing.rule.reading
        readable = files.read_with(tokenizer, reading)
        batches = list(enumerate(batches_of(readable, reading, context)))
        tokenize = partial(_tokenize, store, key, readable.given, reading, tokenizer)
        started[key] = files, tokenizer, len(batches), context.executor.map(tokenize, batches)

    for key, (files, tokenizer, count, tokenized) in started.items():
        parts: list[Part] = []
        context.progress.status(f"Tokenizing {files.name}")
        for batch in range(count):
            with context.progress.watching(partial(_within_batch, store, key, batch)):
                parts += next(tokenized)
            context.progress.status(f"Tokenizing {files.name}: {(batch + 1) / count:.0%}")
        if files.has_changed():
            raise InputError(f"{files.location} changed while it was read. Run the job again.")
        specials = tokens.specials_for(files.given, tokenizer)
        context.corpora[key] = TokenizedCorpus(key, tokenizer.fingerprint, specials, tuple(parts))
        save_corpus(store, context.corpora[key])


def _within_batch(store: Store, key: str, batch: int) -> str:
    return f", {share} of a long document" if (share := progress_of(store, key, batch)) else ""


def _count(corpus: Corpus, patience: float, batch: Batch) -> Census:
    return pieces.read_patiently(batch.pieces, patience, lambda: selection.count(batch, corpus))


def _tokenize(
    store: Store,
    key: str,
    corpus: Corpus,
    reading: Reading,
    tokenizer: Tokenizer,
    numbered: tuple[int, Batch],
) -> list[Part]:
    number, batch = numbered

    def write() -> list[Part]:
        writer, tell = part_writer(store, key, number), partial(note_progress, store, key, number)
        return tokens.write_parts(writer, batch, corpus, reading, tokenizer, tell)

    return pieces.read_patiently(batch.pieces, store.patience, write)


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


def _check_text(evaluation: Evaluation, corpus: TokenizedCorpus) -> None:
    context = evaluation.windowing.context
    for part in (part for part in corpus.parts if part.longest_choice > context):
        raise InputError(
            f"{part.longest_choice_at}: a choice has {part.longest_choice:,} tokens, and "
            f"{evaluation.checkpoint.name} has a context of {context:,}. Raise --context, or leave "
            "the record out with --exclude-ids."
        )
    if not corpus.tokens:
        skips = corpus.skipped().items()
        why = (
            f"{n:,} {key.partition('_')[2].replace('skipped', 'empty')}" for key, n in skips if n
        )
        raise InputError(
            f"{evaluation.corpus.location} has no text to score (records: {', '.join(why) or 0}). "
            "Check the file, its text field and the selection."
        )


def _check_vocabulary(evaluation: Evaluation, corpus: TokenizedCorpus) -> None:
    checkpoint, prefix = evaluation.checkpoint, evaluation.windowing.prefix(corpus.specials) or 0
    highest = max(prefix, *(part.highest_id for part in corpus.parts))
    if checkpoint.vocabulary and highest >= checkpoint.vocabulary:
        if evaluation.corpus.holds_ids:
            raise BrokenModel(
                f"{checkpoint.name} knows {checkpoint.vocabulary} tokens, but "
                f"{evaluation.corpus.location} has the id {highest}. Give ids of its tokenizer."
            )
        raise BrokenModel(
            f"{checkpoint.name} knows {checkpoint.vocabulary} tokens, but its tokenizer gives the "
            f"id {highest}. Name the right one with the model's 'tokenizer' key."
        )
