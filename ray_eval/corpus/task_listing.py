"""What only the whole of a task can tell: how its answers are written, and its examples."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields
from ray_eval.corpus.documents import Place
from ray_eval.corpus.pieces import CorpusFile, Piece
from ray_eval.corpus.readers import read_records
from ray_eval.corpus.tasks.known import KNOWN
from ray_eval.corpus.tasks.posing import Example, TaskCorpus, as_example, question_in
from ray_eval.corpus.tasks.questions import Question, way_of_answers
from ray_eval.spec.job import HUB_SCHEME, SHORT_NAMES, Corpus

MOST_READ = 100_000  # records, which the driver holds for a moment
_SPLITS_OF_SHOTS = {"mmlu": "dev", "lambada": "test"}

Files = Sequence[CorpusFile]


def settled(corpus: Corpus, files: Files, list_files: Callable[[Corpus], Files]) -> Corpus:
    corpus = corpus.model_copy(update={"min_chars": None})  # or it would favour long answers
    if corpus.task == "mmlu" and not (corpus.domain_field or corpus.domain_from):
        corpus = corpus.model_copy(update={"domain_field": "subject"})
    if not corpus.answers:
        corpus = corpus.model_copy(update={"answers": _way_of_answers(corpus, files)})
    if not corpus.shots:
        return corpus
    source = _source_of_shots(corpus)
    examples = _draw(corpus, list_files(source) if source else files)
    return TaskCorpus.model_construct(**dict(corpus), examples=examples)


def _way_of_answers(corpus: Corpus, files: Files) -> object:
    records = (one for _, one in _records(corpus, files) if isinstance(one, dict))
    if isinstance(corpus.task, str) and not fields.hold_question(next(records, ())):
        return KNOWN[corpus.task][1]
    questions = [question for _, question in _questions(corpus, files)]
    try:
        return way_of_answers(questions)
    except InputError as error:
        raise InputError(f"{corpus.source}: {error}") from None


def _source_of_shots(corpus: Corpus) -> Corpus | None:
    if corpus.shots_from:
        return Corpus(source=corpus.shots_from, encoding=corpus.encoding)
    short = SHORT_NAMES.get(str(corpus.task))
    if not (short and corpus.source == HUB_SCHEME + short["source"]):
        return None
    return corpus.model_copy(update={"split": _SPLITS_OF_SHOTS.get(str(corpus.task), "train")})


def _draw(corpus: Corpus, files: Files) -> dict[str, list[Example]]:
    """Those whose hashes come first, so that a file that grows mostly keeps its examples."""

    def rank(example: Example) -> bytes:
        return hashlib.sha256(ascii([corpus.seed, example.text]).encode()).digest()

    pools: dict[str, dict[object, Example]] = {}
    for place, question in _questions(corpus, files):
        try:
            example = as_example(question, corpus)
        except InputError as error:
            _refuse(place, error, corpus)
        else:
            pools.setdefault(question.intro, {}).setdefault(example.contexts, example)
    drawn = {}
    for intro, pool in pools.items():
        listed = list(pool.values())
        ranked = listed if corpus.task == "mmlu" else sorted(listed, key=rank)
        shots = set(ranked[: corpus.shots])
        drawn[intro] = [one for one in listed if one in shots] + ranked[corpus.shots :][:1]
    return drawn


def _records(corpus: Corpus, files: Files) -> Iterator[tuple[Place, object]]:
    pieces = map(Piece.whole, files)
    records = ((Place(one, n), record) for one in pieces for n, record in read_records(one, corpus))
    return itertools.islice(records, MOST_READ)


def _questions(corpus: Corpus, files: Files) -> Iterator[tuple[Place, Question]]:
    for place, record in _records(corpus, files):
        try:
            if not isinstance(record, dict):
                raise record if isinstance(record, InputError) else InputError("it has no fields.")
            yield place, question_in(record, corpus)
        except InputError as error:
            _refuse(place, error, corpus)


def _refuse(place: Place, error: InputError, corpus: Corpus) -> None:
    if not corpus.skip_broken:
        raise InputError(f"{place}: {error}") from None
