"""Finds a corpus: its files, where its text is in them, and its fingerprint."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ray_eval.core.errors import InputError, summarize
from ray_eval.core.files import Location
from ray_eval.core.fingerprints import checksums, digest
from ray_eval.corpus import fields, folders, hub, limits
from ray_eval.corpus.pieces import CorpusFile, Piece, Suffixes
from ray_eval.corpus.readers import read_documents, read_records
from ray_eval.spec.job import Corpus, is_on_hub, spelled_out

_COLUMNS = {"text_field", "id_field", "domain_field", "max_documents"}
_TEXT_FIELDS = ("text_field", "prompt_field", "completion_field", "messages_field")
_OF_TEXTS = {"encoding", "document_per", *_TEXT_FIELDS}
_MOST_SKIPPED = 1000
_WHEREABOUTS = {"source", "name", "config", "split", "revision"}


@dataclass(frozen=True)
class CorpusFiles:
    """A corpus of the job, found."""

    name: str
    location: Location
    given: Corpus
    """With its fields decided, and the ids to leave out listed."""
    files: tuple[CorpusFile, ...]
    fingerprint: str
    """Of the files' contents, the way of reading them and the selection."""
    text_fingerprint: str
    """Of the records' texts and their numbers alone."""

    def has_changed(self) -> bool:
        if is_on_hub(self.given):
            return False
        sums = checksums(file.location for file in self.files)
        return _fingerprint(self.given, self.files, sums) != self.fingerprint

    def record(self) -> dict[str, Any]:
        """Its columns in `results`."""
        options = self.given.model_dump(
            exclude_defaults=True, exclude=_COLUMNS | {"source", "name"}
        )
        if ids := options.get("exclude_ids"):
            options["exclude_ids"] = {"count": len(ids), "digest": digest(ids)}
        return self.given.model_dump(include=_COLUMNS) | {
            "text_field": fields.content_field(self.given),
            "corpus_fingerprint": self.fingerprint,
            "text_fingerprint": self.text_fingerprint,
            "corpus_options": json.dumps(options, sort_keys=True),
        }


@contextmanager
def refusing_unreadable() -> Iterator[None]:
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


def find_corpus(corpus: Corpus, *, only_text: bool = False) -> CorpusFiles:
    """`only_text` is for training text, whose plain files are streamed and have no documents."""
    corpus = corpus.model_copy(update={"exclude_ids": _excluded(corpus)})
    if is_on_hub(corpus):
        found = hub.find(corpus := spelled_out(corpus))
        name, location = found.name, found.root
        sizes = {path: size for path, (size, _) in found.files.items()}
        files = _in_folder(location, sizes, corpus)
        sums = [found.files[file.location.url.removeprefix(f"{location}/")][1] for file in files]
    else:
        location = Location.parse(str(corpus.source))
        name, files = _default_name(location, corpus), _stored(location, corpus)
        sums = checksums(file.location for file in files)
    if is_streamed := only_text and all(file.format == "text" for file in files):
        as_lines = {"document_per": "line", "input_field": None}
        corpus = corpus.model_copy(update=dict.fromkeys(_TEXT_FIELDS) | as_lines)
    _check(location, files, corpus)
    _check_no_copies(files)
    corpus = (
        corpus if is_streamed and files[0].size > limits.RECORD_BYTES else _decided(corpus, files)
    )
    fingerprint = _fingerprint(corpus, files, sums)
    reading = corpus.model_dump(include=_OF_TEXTS | {"input_field" if corpus.input_field else ""})
    texts = digest([[file.format for file in files], sums, reading])
    return CorpusFiles(corpus.name or name, location, corpus, files, fingerprint, texts[:16])


def _stored(location: Location, corpus: Corpus) -> tuple[CorpusFile, ...]:
    if corpus.config or corpus.revision:
        raise InputError(f"{location} is not on the hub. Remove its config and revision.")
    if (size := location.size()) is None:
        return _in_folder(*folders.list_folder(location, corpus.split), corpus)
    if corpus.split:
        raise InputError(f"{location} has no splits. Remove --split.")
    return (CorpusFile.at(location, size, None, corpus),)


def _in_folder(folder: Location, sizes: dict[str, int], corpus: Corpus) -> tuple[CorpusFile, ...]:
    names = list(sizes) if corpus.format == "text" else folders.without_notes(list(sizes))
    return tuple(CorpusFile.at(folder / name, sizes[name], name, corpus) for name in names)


def _check(location: Location, files: tuple[CorpusFile, ...], corpus: Corpus) -> None:
    if not any(file.size for file in files):
        raise InputError(f"{location} is empty. Give a corpus that holds text.")
    examples = {file.format == "text": file.location.name for file in reversed(files)}
    if len(examples) > 1:
        raise InputError(
            f"{location} holds both records ({examples[False]}) and plain text ({examples[True]}). "
            "Choose files with a glob, such as 'FOLDER/**/*.jsonl', or read them all as text with "
            "--format text."
        )
    if True in examples and fields.are_named(corpus):
        raise InputError(
            f"{location} is read as plain text, which has no fields. Name none, or say what it "
            "holds with --format."
        )
    if False in examples and (corpus.document_per != "file" or corpus.keep_line_ends):
        raise InputError(
            f"{location} holds records, whose text is never divided or altered. Remove "
            "--document-per and --keep-line-ends."
        )


def _check_no_copies(files: tuple[CorpusFile, ...]) -> None:
    seen: dict[tuple[Location, str, str], CorpusFile] = {}
    for file in files:
        stem, kind, _ = Suffixes.of(file.location.name)
        key = file.location.parent, stem, kind if file.format == "text" else ""
        if (twin := seen.setdefault(key, file)) is not file:
            raise InputError(
                f"{twin.location} and {file.location.name} look like one text in two forms, which "
                "would be scored twice. Choose one with a glob, or rename one."
            )


def _decided(corpus: Corpus, files: tuple[CorpusFile, ...]) -> Corpus:
    """Looks at the first record. A corpus that is wrong from its start is refused here."""
    pieces = [Piece.whole(file) for file in files]
    if fields.is_undecided(corpus) or corpus.completion_field:
        records = (record for piece in pieces for _, record in read_records(piece, corpus))
        firsts = itertools.islice(records, _MOST_SKIPPED if corpus.skip_broken else 1)
        whole = (one for one in firsts if isinstance(one, dict) and fields.has_content(one, corpus))
        first = {} if files[0].format == "text" else next(whole, {})
        corpus = fields.decided(corpus, first) if fields.is_undecided(corpus) else corpus
        corpus = fields.with_chats(corpus, first) if first else corpus
    next(read_documents(pieces[0], corpus), None)
    return corpus


def _excluded(corpus: Corpus) -> tuple[str, ...]:
    if not isinstance(corpus.exclude_ids, str):
        return tuple(sorted(set(corpus.exclude_ids)))
    file, by_line = Location.parse(corpus.exclude_ids), Corpus(source="ids", document_per="line")
    if (size := file.size()) is None:
        raise InputError(f"{file}: no such file of ids. Give a text file with an id on each line.")
    if (found := CorpusFile.at(file, size, None, by_line)).format != "text":
        raise InputError(f"{file} holds records. Give a text file with an id on each line.")
    return tuple(sorted({id_.text.strip() for id_ in read_documents(Piece.whole(found), by_line)}))


def _default_name(location: Location, corpus: Corpus) -> str:
    """The last part of the path, or from the last part that is not a pattern."""
    parts = location.url.split("/")
    plain = [index for index, part in enumerate(parts) if "*" not in part]
    return "/".join(filter(None, [*parts[plain[-1] :], corpus.split]))


def _fingerprint(corpus: Corpus, files: tuple[CorpusFile, ...], sums: list[str]) -> str:
    contents = [(f.format, f.document_id, f.domain, s) for f, s in zip(files, sums, strict=True)]
    return digest([contents, corpus.model_dump(exclude_defaults=True, exclude=_WHEREABOUTS)])
