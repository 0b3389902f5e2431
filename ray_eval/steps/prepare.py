"""Tokenizes corpora into the store. The driver gets only their descriptions back."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from ray_eval.core.errors import BrokenModel, InputError, NothingToScore
from ray_eval.core.fingerprints import digest
from ray_eval.corpus import pieces, selection, tokenizing, tokens
from ray_eval.corpus.listing import CorpusFiles
from ray_eval.corpus.llama_cpp.process import TokenizerFailure
from ray_eval.corpus.pretokenized import MAX_FOREIGN_SHARE
from ray_eval.corpus.selection import Batch, Counts
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.corpus.tokens import Part, TokenizedCorpus
from ray_eval.spec.job import Corpus, needs_chat_template
from ray_eval.spec.windows import Reading
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.servers import tokenizer_fault
from ray_eval.steps.tokenizers import tokenizers_of
from ray_eval.store.corpora import load_corpus, note_progress, part_writer, progress_of, save_corpus
from ray_eval.store.store import Store


class Prepared(NamedTuple):
    """What each evaluation got, by its id."""

    tokenizers: dict[str, Tokenizer]
    corpora: dict[str, TokenizedCorpus]
    failures: dict[str, str]


class _Tokenizing(NamedTuple):
    """A corpus whose batches the executor is working on."""

    key: str
    files: CorpusFiles
    tokenizer: Tokenizer
    batch_count: int
    results: Iterator[list[Part] | TokenizerFailure]


def prepare(evaluations: list[Evaluation], context: Context) -> Prepared:
    """Gives each evaluation its tokenized corpus. Models that share a tokenizer share that too."""
    tokenizers = {}
    failures = {}
    for evaluation_id, loaded in tokenizers_of(evaluations, context).items():
        if isinstance(loaded, Tokenizer):
            tokenizers[evaluation_id] = loaded
        else:
            failures[evaluation_id] = f"its tokenizer did not load: {loaded}"
    for evaluation in evaluations:
        if evaluation.is_served and evaluation.id in tokenizers:
            fault = _server_fault(evaluation, tokenizers[evaluation.id], context)
            if fault:
                failures[evaluation.id] = _fail_or_refuse(fault, context)
    usable = [evaluation for evaluation in evaluations if evaluation.id not in failures]
    keys = {e.id: _corpus_key(e, tokenizers[e.id]) for e in usable}

    # All corpora are started before any is waited for.
    started = []
    for key, evaluation in {keys[e.id]: e for e in usable}.items():
        if not _load_stored(key, context):
            started.append(_start(key, evaluation, tokenizers[evaluation.id], context))
    aborted = {}
    for work in started:
        try:
            context.corpora[work.key] = _finish(work, context)
        except TokenizerFailure as failure:
            aborted[work.key] = f"its text could not be tokenized: {failure}"

    corpora = {}
    for evaluation in usable:
        if keys[evaluation.id] in aborted:
            failures[evaluation.id] = aborted[keys[evaluation.id]]
            continue
        corpus = context.corpora[keys[evaluation.id]]
        _check_text(evaluation, corpus)
        _warn_of_foreign_ids(evaluation, corpus, context)
        fault = _vocabulary_fault(evaluation, corpus)
        if fault is None:
            corpora[evaluation.id] = corpus
        else:
            failures[evaluation.id] = _fail_or_refuse(fault, context)
    return Prepared(tokenizers, corpora, failures)


def batches_of(files: CorpusFiles, reading: Reading, context: Context) -> list[Batch]:
    """Divides a corpus into the batches that tasks read, and draws its sample."""
    corpus = files.given
    batches = [Batch(group) for group in pieces.batches(files.files, corpus)]
    if reading.is_one_document or corpus.max_documents:  # These must be read in order.
        batches = [Batch([piece for batch in batches for piece in batch.pieces])]

    def count_all(some: list[Batch]) -> Iterator[Counts]:
        context.progress.status(f"Counting the documents of {files.name}")
        return context.executor.map(partial(_count, corpus, context.store.patience), some)

    return selection.coordinate(batches, corpus, count_all)


def _fail_or_refuse(fault: str, context: Context) -> str:
    """Returns a model's fault if others can go on without it, and otherwise refuses the job."""
    if context.model_count == 1 or context.job.gate:
        raise BrokenModel(fault)
    return fault


def _server_fault(evaluation: Evaluation, tokenizer: Tokenizer, context: Context) -> str | None:
    key = evaluation.checkpoint.fingerprint
    if key not in context.server_faults:
        context.server_faults[key] = tokenizer_fault(evaluation, tokenizer)
    return context.server_faults[key]


def _corpus_key(evaluation: Evaluation, tokenizer: Tokenizer) -> str:
    layout = [tokens.CACHE_VERSION, pieces.PIECE_BYTES, tokens.PART_CHARS]
    if evaluation.corpus.given.task:
        layout.append(tokenizing.CHOICE_OVERHEAD_CHARS)
    reading = asdict(evaluation.windowing.rule.reading)
    reader = tokenizer.fingerprint, _chat_template(evaluation, tokenizer), reading
    return digest([layout, evaluation.corpus.fingerprint, reader])


def _chat_template(evaluation: Evaluation, tokenizer: Tokenizer) -> dict[str, Any] | None:
    """Returns the chat template, if the corpus needs it."""
    if not needs_chat_template(evaluation.corpus.given):
        return None
    if evaluation.is_task and not tokenizer.chat_template:
        raise InputError(
            f"{evaluation.checkpoint.name} has no chat template for {evaluation.corpus.name}. Name "
            "a tokenizer that has one with --tokenizer, or remove chat_template."
        )
    if not tokenizer.chat_template:
        raise InputError(
            f"{evaluation.corpus.name} holds chats, and {evaluation.checkpoint.name} has no chat "
            "template. Name a tokenizer that has one with --tokenizer, or give plain text."
        )
    return asdict(tokenizer.chat_template)


def _load_stored(key: str, context: Context) -> bool:
    """Puts a stored corpus into `context.corpora`, and says whether it is there now."""
    if key not in context.corpora and not context.stored.rescore:
        stored = load_corpus(context.store, key)
        if stored:
            context.corpora[key] = stored
    return key in context.corpora


def _start(key: str, evaluation: Evaluation, tokenizer: Tokenizer, context: Context) -> _Tokenizing:
    reading = evaluation.windowing.rule.reading
    readable = evaluation.corpus.read_with(tokenizer, reading)
    batches = batches_of(readable, reading, context)
    tokenize = partial(_tokenize, context.store, key, readable.given, reading, tokenizer)
    results = context.executor.map(tokenize, list(enumerate(batches)))
    return _Tokenizing(key, evaluation.corpus, tokenizer, len(batches), results)


def _finish(work: _Tokenizing, context: Context) -> TokenizedCorpus:
    files = work.files
    progress = context.progress
    progress.status(f"Tokenizing {files.name}")
    parts: list[Part] = []
    for batch in range(work.batch_count):
        with progress.watching(partial(_progress_within, context.store, work.key, batch)):
            result = next(work.results)
        if isinstance(result, TokenizerFailure):
            raise result
        parts += result
        progress.status(f"Tokenizing {files.name}: {(batch + 1) / work.batch_count:.0%}")
    if files.has_changed():
        raise InputError(f"{files.location} changed while it was read. Run the job again.")
    specials = tokenizing.specials_for(files.given, work.tokenizer)
    corpus = TokenizedCorpus(work.key, work.tokenizer.fingerprint, specials, tuple(parts))
    save_corpus(context.store, corpus)
    return corpus


def _progress_within(store: Store, key: str, batch: int) -> str:
    share = progress_of(store, key, batch)
    return f", {share} of a long document" if share else ""


def _count(corpus: Corpus, patience: float, batch: Batch) -> Counts:
    return pieces.read_patiently(batch.pieces, patience, lambda: selection.count(batch, corpus))


def _tokenize(
    store: Store,
    key: str,
    corpus: Corpus,
    reading: Reading,
    tokenizer: Tokenizer,
    numbered_batch: tuple[int, Batch],
) -> list[Part] | TokenizerFailure:
    number, batch = numbered_batch

    def write_parts() -> list[Part]:
        write = part_writer(store, key, number)
        on_progress = partial(note_progress, store, key, number)
        return tokenizing.write_parts(write, batch, corpus, reading, tokenizer, on_progress)

    try:
        return pieces.read_patiently(batch.pieces, store.patience, write_parts)
    except TokenizerFailure as failure:
        return failure  # An error in a task would end the whole job.


def _check_text(evaluation: Evaluation, corpus: TokenizedCorpus) -> None:
    context = evaluation.windowing.context
    for part in corpus.parts:
        if part.longest_choice > context:
            raise InputError(
                f"{part.longest_choice_at}: a choice has {part.longest_choice:,} tokens, and "
                f"{evaluation.checkpoint.name} has a context of {context:,}. Raise --context, or "
                "leave the record out with --exclude-ids."
            )
    if corpus.tokens == 0:
        reasons = []
        for column, count in corpus.skipped().items():
            reason = column.removeprefix("documents_").replace("skipped", "empty")
            if count:
                reasons.append(f"{count:,} {reason}")
        records = ", ".join(reasons) or "0"
        raise NothingToScore(
            f"{evaluation.corpus.location} has no text to score (records: {records}). "
            "Check the file, its text field and the selection."
        )


def _warn_of_foreign_ids(evaluation: Evaluation, corpus: TokenizedCorpus, context: Context) -> None:
    share = max(part.ids_unlike for part in corpus.parts)
    if share > MAX_FOREIGN_SHARE:
        context.progress.note(
            f"Warning: {evaluation.corpus.name} seems to hold another tokenizer's ids, which "
            f"would make its results meaningless. {share:.0%} of a sample are not what the "
            "model's tokenizer makes of the text that they encode.",
            once=True,
        )


def _vocabulary_fault(evaluation: Evaluation, corpus: TokenizedCorpus) -> str | None:
    """Describes an id that is beyond the model's vocabulary, if there is one."""
    checkpoint = evaluation.checkpoint
    prefix = evaluation.windowing.prefix(corpus.specials) or 0
    highest = max(prefix, *(part.highest_id for part in corpus.parts))
    if not checkpoint.vocabulary or highest < checkpoint.vocabulary:
        return None
    knows = f"{checkpoint.name} knows {checkpoint.vocabulary} tokens"
    if evaluation.corpus.holds_ids:
        return (
            f"{knows}, but {evaluation.corpus.location} has the id {highest}. Give ids of its "
            "tokenizer."
        )
    return (
        f"{knows}, but its tokenizer gives the id {highest}. Name the right one with the model's "
        "'tokenizer' key."
    )
