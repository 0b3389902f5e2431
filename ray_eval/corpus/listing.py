"""Finds a corpus: its files, the fields that hold its text, and its fingerprint."""

import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ray_eval.core.errors import InputError, summarize
from ray_eval.core.files import Location
from ray_eval.core.fingerprints import checksums, digest
from ray_eval.corpus import fields, folders, hub, limits
from ray_eval.corpus.chats import holds_chat
from ray_eval.corpus.lm_eval.harness import Grader
from ray_eval.corpus.lm_eval.rendered import RenderedCorpus
from ray_eval.corpus.mmlu_files import subject_in_name
from ray_eval.corpus.pieces import CorpusFile, FileName, Piece
from ray_eval.corpus.pretokenized import TokenCorpus
from ray_eval.corpus.readers import read_documents, read_records
from ray_eval.corpus.task_listing import complete_task
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.spec.job import LM_EVAL_SEED, Corpus, is_of_lm_eval, is_on_hub, spelled_out
from ray_eval.spec.windows import Reading

Files = tuple[CorpusFile, ...]

_KEYS_WITH_COLUMNS = {"text_field", "id_field", "domain_field", "max_documents"}
_LOCATION_KEYS = {"source", "name", "config", "split", "revision", "shots_from"}
_UNLISTED_KEYS = {"source", "name", "examples", "grading"}
_TEXT_FIELDS = ("text_field", "prompt_field", "completion_field", "messages_field")
_TEXT_KEYS = {"encoding", "document_per", *_TEXT_FIELDS}
# These enter the text's fingerprint only where they are set, so that stored fingerprints hold.
_OPTIONAL_TEXT_KEYS = (
    "input_field",
    "tokens_field",
    "token_dtype",
    "task",
    "shots",
    "chat_template",
)
_MAX_BROKEN_FIRST_RECORDS = 1000


@dataclass(frozen=True)
class CorpusFiles:
    """A corpus of the job, with its files found."""

    name: str
    location: Location
    given: Corpus
    """The job's entry, with its fields decided and the ids to leave out listed."""
    files: Files
    fingerprint: str
    """A hash of the files' contents, the way of reading them and the selection."""
    text_fingerprint: str
    """A hash of only what decides the records' texts and their numbers."""
    found_at: datetime = field(default_factory=lambda: datetime.now(UTC), compare=False)

    @property
    def holds_ids(self) -> bool:
        return bool(self.given.tokens_field) or self.files[0].format == "tokens"

    @property
    def grader(self) -> Grader | None:
        """Only a task of lm-eval has one."""
        return self.given.grader if isinstance(self.given, RenderedCorpus) else None

    def read_with(self, tokenizer: Tokenizer, reading: Reading) -> "CorpusFiles":
        """Gives a corpus of ids the tokenizer that it needs to have documents and a text."""
        if not self.holds_ids:
            return self
        fingerprint = digest([self.fingerprint, tokenizer.fingerprint])
        given = TokenCorpus.of(self.given, tokenizer, reading)
        return replace(self, given=given, fingerprint=fingerprint)

    def has_changed(self) -> bool:
        if is_on_hub(self.given):
            return False
        sums = _checksums(self.files, checksums)
        return _fingerprint(self.given, self.files, sums) != self.fingerprint

    def record(self) -> dict[str, Any]:
        """Returns its columns of `results`."""
        options = self.given.model_dump(
            exclude_defaults=True, exclude=_KEYS_WITH_COLUMNS | _UNLISTED_KEYS
        )
        excluded = options.get("exclude_ids")
        if excluded:
            options["exclude_ids"] = {"count": len(excluded), "digest": digest(excluded)}
        columns = self.given.model_dump(include=_KEYS_WITH_COLUMNS)
        if isinstance(self.given, RenderedCorpus):
            columns["max_documents"] = self.given.limit
        return columns | {
            "text_field": fields.content_field(self.given),
            "shots": self.given.shots if self.given.task else None,
            "corpus_fingerprint": self.fingerprint,
            "text_fingerprint": self.text_fingerprint,
            "corpus_options": json.dumps(options, sort_keys=True),
        }


class _Listing(NamedTuple):
    default_name: str
    location: Location
    files: Files
    checksums: list[str]


def find_corpus(
    corpus: Corpus, at: Location | None = None, *, only_text: bool = False
) -> CorpusFiles:
    """Lists and hashes a corpus's files, and refuses a corpus that is wrong from its start.

    `at` is its location, if the caller has that. `only_text` is for training text, whose plain
    files are streamed and have no documents.
    """
    corpus = corpus.model_copy(update={"exclude_ids": _excluded_ids(corpus)})
    if is_on_hub(corpus):
        corpus = spelled_out(corpus)
        listing = _list_on_hub(corpus)
    elif isinstance(corpus, RenderedCorpus):
        listing = _list_in_storage(corpus, corpus.file)._replace(
            default_name=corpus.grader.loaded.name, location=Location(str(corpus.source))
        )
    else:
        listing = _list_in_storage(corpus, at)
    files = tuple(
        replace(file, number=number, checksum=checksum)
        for number, (file, checksum) in enumerate(
            zip(listing.files, listing.checksums, strict=True)
        )
    )

    is_streamed = only_text and all(file.format == "text" for file in files)
    if is_streamed:
        no_fields = dict.fromkeys([*_TEXT_FIELDS, "input_field"])
        corpus = corpus.model_copy(update=no_fields | {"document_per": "line"})
    _check_formats(listing.location, files, corpus)
    _check_no_copies(files)
    may_have_huge_line = is_streamed and files[0].size > limits.RECORD_BYTES
    if not may_have_huge_line:
        corpus = _decide_from_records(corpus, files)
    if not corpus.task:
        corpus = _without_task_keys(corpus)

    name = corpus.name or listing.default_name
    if corpus.name in (None, corpus.task):
        name += prompting_in_name(corpus)
    fingerprint = _fingerprint(corpus, files, listing.checksums)
    text_fingerprint = _text_fingerprint(corpus, files, listing.checksums)
    return CorpusFiles(name, listing.location, corpus, files, fingerprint, text_fingerprint)


def prompting_in_name(corpus: Corpus) -> str:
    """Returns a text such as " (5-shot, seed 1, chat)"."""
    marks = []
    if corpus.shots:
        marks.append(f"{corpus.shots}-shot")
    if corpus.shots and corpus.seed != (LM_EVAL_SEED if is_of_lm_eval(corpus) else 0):
        marks.append(f"seed {corpus.seed}")
    if corpus.chat_template:
        marks.append("chat")
    return f" ({', '.join(marks)})" if marks else ""


@contextmanager
def refusing_unreadable() -> Iterator[None]:
    """Turns the errors of listing files into messages for the user."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"A file's name is not UTF-8 ({getattr(error, 'object', '')!a}). Rename it. If it is "
            "UTF-8, start Python with PYTHONUTF8=1."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot read the job's files ({summarize(error)}). Check permissions and credentials."
        ) from None


def _list_files(corpus: Corpus) -> Files:
    listing = _list_on_hub(spelled_out(corpus)) if is_on_hub(corpus) else _list_in_storage(corpus)
    _check_formats(listing.location, listing.files, corpus)
    _check_no_copies(listing.files)
    return listing.files


def _list_on_hub(corpus: Corpus) -> _Listing:
    found = hub.find(corpus)
    sizes = {path: file.size for path, file in found.files.items()}
    size_of = {found.root / path: file.size for path, file in found.files.items()}
    checksum_of = {found.root / path: file.checksum for path, file in found.files.items()}
    files = _files_in_folder(found.root, sizes, corpus, size_of.get)
    sums = _checksums(files, lambda locations: [checksum_of[location] for location in locations])
    return _Listing(found.name, found.root, files, sums)


def _list_in_storage(corpus: Corpus, at: Location | None = None) -> _Listing:
    """Lists a corpus on a disk or in a bucket."""
    location = at or Location.parse(str(corpus.source))
    if corpus.config or corpus.revision:
        raise InputError(f"{location} is not on the hub. Remove its config and revision.")
    file = _megatron_data(location, corpus) or location
    size = file.size()
    if size is None:
        folder, sizes = folders.list_folder(location, corpus.split)
        files = _files_in_folder(folder, sizes, corpus, Location.size)
    elif corpus.split:
        raise InputError(f"{location} has no splits. Remove --split.")
    else:
        files = (_with_index(CorpusFile.at(file, size, None, corpus), Location.size),)
    return _Listing(_default_name(location, corpus), location, files, _checksums(files, checksums))


def _megatron_data(location: Location, corpus: Corpus) -> Location | None:
    """Returns the .bin of a Megatron pair that is named by either file, or by their stem."""
    stem = location.url.removesuffix(".idx").removesuffix(".bin")
    data = replace(location, url=f"{stem}.bin")
    index = replace(location, url=f"{stem}.idx")
    if corpus.format == "text" or data.size() is None or index.size() is None:
        return None
    return data if location in (data, index) or not location.exists() else None


def _files_in_folder(
    folder: Location,
    sizes: folders.Sizes,
    corpus: Corpus,
    size_of: Callable[[Location], int | None],
) -> Files:
    paths = list(sizes) if corpus.format == "text" else folders.without_notes(list(sizes))
    files = [CorpusFile.at(folder / path, sizes[path], path, corpus) for path in paths]
    files = [_with_index(file, size_of) for file in files]
    indexes = {file.index.location for file in files if file.index}
    return tuple(file for file in files if file.location not in indexes)


def _with_index(file: CorpusFile, size_of: Callable[[Location], int | None]) -> CorpusFile:
    """Attaches Megatron's .idx to a .bin that has one."""
    if file.format != "tokens" or not file.location.name.endswith(".bin"):
        return file
    index = file.location.parent / f"{file.location.name.removesuffix('.bin')}.idx"
    size = size_of(index)
    if size is None:
        return file
    return replace(file, index=replace(file, location=index, size=size))


def _checksums(files: Files, compute: Callable[[list[Location]], list[str]]) -> list[str]:
    """Returns a checksum for each file, which covers its index too."""
    sums = compute([file.location for file in files])
    index_sums = iter(compute([file.index.location for file in files if file.index]))
    return [
        checksum + next(index_sums) if file.index else checksum
        for file, checksum in zip(files, sums, strict=True)
    ]


def _check_formats(location: Location, files: Files, corpus: Corpus) -> None:
    if not any(file.size for file in files):
        raise InputError(f"{location} is empty. Give a corpus that holds text.")
    if corpus.token_dtype or any(file.format == "tokens" for file in files):
        _check_token_files(location, files, corpus)
    plain = [file.location.name for file in files if file.format == "text"]
    records = [file.location.name for file in files if file.format != "text"]
    if plain and records:
        raise InputError(
            f"{location} holds both records ({records[0]}) and plain text ({plain[0]}). "
            "Choose files with a glob, such as 'FOLDER/**/*.jsonl', or read them all as text with "
            "--format text."
        )
    if plain and fields.are_named(corpus):
        raise InputError(
            f"{location} is read as plain text, which has no fields. Name none, or say what it "
            "holds with --format."
        )
    if records and (corpus.document_per != "file" or corpus.keep_line_ends):
        raise InputError(
            f"{location} holds records, whose text is never divided or altered. Remove "
            "--document-per and --keep-line-ends."
        )


def _check_token_files(location: Location, files: Files, corpus: Corpus) -> None:
    for file in files:
        if file.format != "tokens":
            raise InputError(
                f"{file.location} is not named as a file of token ids is. Choose files with a "
                "glob, such as 'FOLDER/*.bin', give --format tokens, or remove --token-dtype."
            )
    if fields.are_named(corpus):
        raise InputError(f"{location} holds token ids, which have no fields. Name none.")


def _check_no_copies(files: Files) -> None:
    seen: dict[tuple[Location, str, str], CorpusFile] = {}
    for file in files:
        name = FileName.parse(file.location.name)
        # main.c and main.h are two texts, but test.csv and test.jsonl are one.
        extension = name.extension if file.format == "text" else ""
        first = seen.setdefault((file.location.parent, name.stem, extension), file)
        if first is not file:
            raise InputError(
                f"{first.location} and {file.location.name} look like one text in two forms, which "
                "would be scored twice. Choose one with a glob, or rename one."
            )


def _decide_from_records(corpus: Corpus, files: Files) -> Corpus:
    """Returns the corpus with what its first records decide, and checks that they can be read."""
    if files[0].format == "tokens":
        for file in files:
            next(read_records(Piece.whole(file), corpus), None)  # This checks its layout.
        return corpus

    if fields.is_undecided(corpus) or corpus.completion_field:
        first = _first_record(corpus, files)
        corpus = fields.decide(corpus, first)
        completion = corpus.completion_field
        if completion and holds_chat(first, corpus):
            as_chat = {"messages_field": completion, "completion_field": None}
            corpus = corpus.model_copy(update=as_chat)
    if corpus.task and not is_of_lm_eval(corpus):
        corpus = complete_task(corpus, files, _list_files)
    next(read_documents(Piece.whole(files[0]), corpus), None)
    return corpus


def _first_record(corpus: Corpus, files: Files) -> fields.Record:
    """Returns the first record that has something to score, or an empty one."""
    if files[0].format == "text":
        return {}
    records = itertools.chain.from_iterable(
        read_records(Piece.whole(file), corpus) for file in files
    )
    tries = _MAX_BROKEN_FIRST_RECORDS if corpus.skip_broken else 1
    for _, record in itertools.islice(records, tries):
        if isinstance(record, dict) and fields.has_content(record, corpus):
            return record
    return {}


def _without_task_keys(corpus: Corpus) -> Corpus:
    """Resets the keys of tasks, which a flag sets for every corpus of a job."""
    update = {"answers": None, "shots": 0, "shots_from": None, "chat_template": False}
    if corpus.shots and not (corpus.sample or corpus.sample_per_domain):
        update["seed"] = 0  # It was meant for the examples.
    return corpus.model_copy(update=update)


def _excluded_ids(corpus: Corpus) -> tuple[str, ...]:
    if not isinstance(corpus.exclude_ids, str):
        return tuple(sorted(set(corpus.exclude_ids)))
    location = Location.parse(corpus.exclude_ids)
    cure = "Give a text file with an id on each line."
    size = location.size()
    if size is None:
        raise InputError(f"{location}: no such file of ids. {cure}")
    by_line = Corpus(source="ids", document_per="line")
    file = CorpusFile.at(location, size, None, by_line)
    if file.format != "text":
        raise InputError(f"{location} holds records. {cure}")
    ids = {line.text.strip() for line in read_documents(Piece.whole(file), by_line)}
    return tuple(sorted(ids))


def _default_name(location: Location, corpus: Corpus) -> str:
    """Returns the path from its last part that has no wildcard, followed by the split."""
    parts = location.url.split("/")
    start = max(number for number, part in enumerate(parts) if "*" not in part)
    return "/".join(filter(None, [*parts[start:], corpus.split]))


def _fingerprint(corpus: Corpus, files: Files, sums: list[str]) -> str:
    contents = [
        (file.format, file.document_id, file.domain, checksum)
        for file, checksum in zip(files, sums, strict=True)
    ]
    subjects = filter(None, (subject_in_name(file, corpus) for file in files))
    keys = corpus.model_dump(exclude_defaults=True, exclude=_LOCATION_KEYS)
    return digest([contents, keys, *subjects])


def _text_fingerprint(corpus: Corpus, files: Files, sums: list[str]) -> str:
    keys = _TEXT_KEYS | {key for key in _OPTIONAL_TEXT_KEYS if getattr(corpus, key)}
    formats = [file.format for file in files]
    return digest([formats, sums, corpus.model_dump(include=keys)])[:16]
