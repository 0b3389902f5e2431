"""Reads through a task for what no single record tells: its answers' format, and its examples."""

import bisect
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields
from ray_eval.corpus.pieces import CorpusFile, Piece
from ray_eval.corpus.prompts import KNOWN_TASKS, Example, TaskCorpus, question_in, render_example
from ray_eval.corpus.questions import Question, infer_answer_format
from ray_eval.corpus.readers import read_records
from ray_eval.corpus.streams import Place
from ray_eval.spec.job import HUB_SCHEME, SHORT_NAMES, Answers, Corpus

MAX_RECORDS_READ = 100_000

Files = Sequence[CorpusFile]


def complete_task(corpus: Corpus, files: Files, list_files: Callable[[Corpus], Files]) -> Corpus:
    """Returns the task with its answers' format decided and its examples drawn."""
    corpus = corpus.model_copy(update={"min_chars": None})  # It would favour long answers.
    if corpus.task == "mmlu" and not (corpus.domain_field or corpus.domain_from):
        corpus = corpus.model_copy(update={"domain_field": "subject"})
    if not corpus.answers:
        corpus = corpus.model_copy(update={"answers": _answer_format(corpus, files)})
    if not corpus.shots:
        return corpus
    source = _source_of_examples(corpus)
    examples = _draw_examples(corpus, list_files(source) if source else files)
    return TaskCorpus.model_construct(**dict(corpus), examples=examples)


def _answer_format(corpus: Corpus, files: Files) -> Answers | None:
    if isinstance(corpus.task, str):
        records = (record for _, record in _records(corpus, files) if isinstance(record, dict))
        if not fields.hold_question(next(records, ())):
            return KNOWN_TASKS[corpus.task].answers
    questions = (question for _, question in _questions(corpus, files))
    return infer_answer_format(questions, corpus.source)


def _source_of_examples(corpus: Corpus) -> Corpus | None:
    """Returns the corpus to draw examples from, unless that is the task itself."""
    if corpus.shots_from:
        return Corpus(source=corpus.shots_from, encoding=corpus.encoding)
    if not isinstance(corpus.task, str):
        return None
    if corpus.source != HUB_SCHEME + SHORT_NAMES[corpus.task]["source"]:
        return None
    return corpus.model_copy(update={"split": KNOWN_TASKS[corpus.task].examples_split})


def _draw_examples(corpus: Corpus, files: Files) -> dict[str, list[Example]]:
    """Returns, for each intro, the examples in the file's order and then one spare.

    Those with the lowest hashes are drawn, so a file that grows mostly keeps its examples. MMLU
    takes the first ones.
    """
    lowest: dict[str, list[tuple[bytes, int, Example]]] = defaultdict(list)
    seen_questions = set()
    for number, (place, question) in enumerate(_questions(corpus, files)):
        try:
            example = render_example(question, corpus)
        except InputError as error:
            _refuse_unless_skipped(place, error, corpus)
            continue
        question_hash = _hash([question.intro, example.contexts])
        if question_hash in seen_questions:
            continue
        seen_questions.add(question_hash)
        rank = b"" if corpus.task == "mmlu" else _hash([corpus.seed, example.text])
        bisect.insort(lowest[question.intro], (rank, number, example))
        del lowest[question.intro][corpus.shots + 1 :]

    drawn = {}
    for intro, ranked in lowest.items():
        shots = sorted(ranked[: corpus.shots], key=lambda entry: entry[1])
        spare = ranked[corpus.shots :]
        drawn[intro] = [example for _, _, example in shots + spare]
    return drawn


def _hash(value: object) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()


def _records(corpus: Corpus, files: Files) -> Iterator[tuple[Place, object]]:
    def read_all() -> Iterator[tuple[Place, object]]:
        for piece in map(Piece.whole, files):
            for number, record in read_records(piece, corpus):
                yield Place(piece, number), record

    return itertools.islice(read_all(), MAX_RECORDS_READ)


def _questions(corpus: Corpus, files: Files) -> Iterator[tuple[Place, Question]]:
    for place, record in _records(corpus, files):
        try:
            if isinstance(record, InputError):
                raise record
            if not isinstance(record, dict):
                raise InputError("it has no fields.")
            yield place, question_in(record, corpus)
        except InputError as error:
            _refuse_unless_skipped(place, error, corpus)


def _refuse_unless_skipped(place: Place, error: InputError, corpus: Corpus) -> None:
    if not corpus.skip_broken:
        raise InputError(f"{place}: {error}") from None
