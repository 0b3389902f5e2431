"""Reads through a task for what no single record tells: its answers' format, and its examples."""

import bisect
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields, streams
from ray_eval.corpus.answers import infer_answer_format
from ray_eval.corpus.known_tasks import KNOWN_TASKS, known_layout
from ray_eval.corpus.pieces import CorpusFile, FileName, Piece, is_utf8
from ray_eval.corpus.prompts import Example, TaskCorpus, question_in, render_example
from ray_eval.corpus.questions import Question, not_shown, unshown_texts
from ray_eval.corpus.readers import read_records
from ray_eval.corpus.streams import Place
from ray_eval.spec.job import HUB_SCHEME, SHORT_NAMES, Answers, Corpus, Template

MAX_RECORDS_READ = 100_000
_RECORDS_COMPARED = 2000
_WORDS_IN_A_SENTENCE = 3

Files = Sequence[CorpusFile]


def complete_task(corpus: Corpus, files: Files, list_files: Callable[[Corpus], Files]) -> Corpus:
    """Returns the task with its answers' format decided and its examples drawn."""
    corpus = corpus.model_copy(update={"min_chars": None})  # It would favour long answers.
    if corpus.task == "mmlu" and not (corpus.domain_field or corpus.domain_from):
        corpus = corpus.model_copy(update={"domain_field": "subject"})
    _check_questions_differ(corpus, files)
    given_answers = corpus.answers
    if not given_answers:
        corpus = corpus.model_copy(update={"answers": _answer_format(corpus, files)})
    if not corpus.shots:
        return corpus

    source = _source_of_examples(corpus, files)
    example_files = list_files(source) if source else files
    are_apart = {file.location for file in files}.isdisjoint(f.location for f in example_files)
    reading = _reading_of_examples(corpus, example_files, given_answers) if are_apart else corpus
    has_set_examples = are_apart and corpus.task == "mmlu"
    examples = _draw_examples(reading, example_files, keeps_repeats=has_set_examples)
    return TaskCorpus.model_construct(
        **dict(corpus), examples=examples, has_set_examples=has_set_examples
    )


def _check_questions_differ(corpus: Corpus, files: Files) -> None:
    """Refuses questions that look alike, but differ in their answers and in an unshown sentence."""
    if not isinstance(corpus.task, Template) or corpus.task.context is not None:
        return
    labels = corpus.id_field or "id", corpus.domain_field, *fields.QUESTION_FIELDS["answer"]
    seen: dict[tuple[str, ...], tuple[Question, dict[str, list[str]]]] = {}
    for place, record in itertools.islice(_records(corpus, files), _RECORDS_COMPARED):
        if not isinstance(record, dict):
            continue
        try:
            question = question_in(record, corpus)
        except InputError:  # It is refused, or skipped, when it is read.
            continue
        unshown = unshown_texts(record, question)
        first, of_first = seen.setdefault(
            (*question.contexts, *question.endings), (question, unshown)
        )
        for name, texts in unshown.items():
            is_sentence = name not in labels and len(texts[0].split()) >= _WORDS_IN_A_SENTENCE
            if is_sentence and question != first and texts != of_first.get(name):
                raise InputError(
                    f"{place}: it looks like an earlier question, since {not_shown(name)}"
                )


def _answer_format(
    corpus: Corpus, files: Files, given: Answers | None = None, likely: Answers | None = None
) -> Answers | None:
    """For examples, `given` is what the job says of the questions, and `likely` what they have."""
    first = next((record for _, record in _records(corpus, files) if isinstance(record, dict)), {})
    known = known_layout(first, corpus)
    if known and not given:
        return known.answers
    questions = (question for _, question in _questions(corpus, files))
    return infer_answer_format(questions, corpus.source, likely)


def _source_of_examples(corpus: Corpus, files: Files) -> Corpus | None:
    """Returns the corpus to draw examples from, unless that is the task itself."""
    if corpus.shots_from:
        names = corpus.shots_from, files[0].location.name
        are_alike = len({FileName.parse(name).extension for name in names}) == 1
        return Corpus(source=corpus.shots_from, format=corpus.format if are_alike else None)
    if not isinstance(corpus.task, str):
        return None
    if corpus.source != HUB_SCHEME + SHORT_NAMES[corpus.task]["source"]:
        return None
    return corpus.model_copy(update={"split": KNOWN_TASKS[corpus.task].examples_split})


def _reading_of_examples(corpus: Corpus, files: Files, given_answers: Answers | None) -> Corpus:
    """Returns the task with the keys of its examples' files, which may be written otherwise."""
    reading = corpus.model_copy(update={"source": corpus.shots_from or corpus.source})
    in_utf8 = reading.model_copy(update={"encoding": "utf-8"})
    if not is_utf8(corpus) and all(_is_text(file, in_utf8) for file in files):
        reading = in_utf8  # cp1252 would decode it too, and wrongly.
    answers = _answer_format(reading, files, given_answers, likely=corpus.answers)
    return reading.model_copy(update={"answers": answers})


def _is_text(file: CorpusFile, corpus: Corpus) -> bool:
    try:
        with streams.decoded(Piece.whole(file), corpus) as stream:
            return all(streams.first_undecoded(line) is None for _, line in streams.lines(stream))
    except streams.Unreadable:
        return False


def _draw_examples(
    corpus: Corpus, files: Files, *, keeps_repeats: bool
) -> dict[str, list[Example]]:
    """Returns, for each intro, the examples in the file's order and then one spare.

    Those with the lowest hashes are drawn, so a file that grows mostly keeps its examples. MMLU
    takes the first ones.
    """
    shots = corpus.shots or 0
    lowest: dict[str, list[tuple[bytes, int, Example]]] = defaultdict(list)
    seen_questions = set()
    for number, (place, question) in enumerate(_questions(corpus, files)):
        try:
            example = render_example(question, corpus)
            if streams.first_undecoded(example.text, allows_nul=True) is not None:
                raise InputError("it holds half of a character. Fix or remove it.")
        except InputError as error:
            _refuse_unless_skipped(place, error, corpus)
            continue
        question_hash = _hash([question.intro, example.contexts])
        if question_hash in seen_questions and not keeps_repeats:
            continue
        seen_questions.add(question_hash)
        rank = b"" if corpus.task == "mmlu" else _hash([corpus.seed, example.text])
        bisect.insort(lowest[question.intro], (rank, number, example))
        del lowest[question.intro][shots + 1 :]

    if not lowest:
        raise InputError(f"{corpus.source} has no example that can be read. Check the file.")
    drawn = {}
    for intro, ranked in lowest.items():
        in_order = sorted(ranked[:shots], key=lambda entry: entry[1])
        spare = ranked[shots:]
        drawn[intro] = [example for _, _, example in in_order + spare]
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
                raise InputError("it has no fields. Give questions in JSON, CSV or Parquet.")
            yield place, question_in(record, corpus)
        except InputError as error:
            _refuse_unless_skipped(place, error, corpus)


def _refuse_unless_skipped(place: Place, error: InputError, corpus: Corpus) -> None:
    if not corpus.skip_broken:
        raise InputError(f"{place}: {error}") from None
