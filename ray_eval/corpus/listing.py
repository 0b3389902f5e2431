"""Finds a corpus: its files, where its text is in them, and its fingerprint."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ray_eval.core.errors import InputError, summarize
from ray_eval.core.files import Location
from ray_eval.core.fingerprints import checksums, digest
from ray_eval.corpus import fields, folders, hub, limits, task_listing
from ray_eval.corpus.pieces import CorpusFile, Piece, Suffixes
from ray_eval.corpus.pretokenized import TokenCorpus
from ray_eval.corpus.readers import read_documents, read_records
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.spec.job import Corpus, is_on_hub, spelled_out
from ray_eval.spec.windows import Reading

_COLUMNS = {"text_field", "id_field", "domain_field", "max_documents"}
_TEXT_FIELDS = ("text_field", "prompt_field", "completion_field", "messages_field")
_OF_TEXTS = {"encoding", "document_per", *_TEXT_FIELDS}
_IF_SET = ("input_field", "tokens_field", "token_dtype", "task", "shots")  # later keys
_MOST_SKIPPED = 1000
_WHEREABOUTS = {"source", "name", "config", "split", "revision", "shots_from"}
_NO_TASK = {"answers": None, "shots": 0, "shots_from": None}

Listed = tuple[str, Location, tuple[CorpusFile, ...], list[str]]
"""A corpus's name, its place, its files and their checksums."""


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

    @property
    def holds_ids(self) -> bool:
        return bool(self.given.tokens_field) or self.files[0].format == "tokens"

    def read_with(self, tokenizer: Tokenizer, reading: Reading) -> "CorpusFiles":
        """Ids have documents and a text only by a tokenizer."""
        if not self.holds_ids:
            return self
        fingerprint = digest([self.fingerprint, tokenizer.fingerprint])
        given = TokenCorpus.of(self.given, tokenizer, reading)
        return replace(self, given=given, fingerprint=fingerprint)

    def has_changed(self) -> bool:
        if is_on_hub(self.given):
            return False
        sums = _sums(self.files, checksums)
        return _fingerprint(self.given, self.files, sums) != self.fingerprint

    def record(self) -> dict[str, Any]:
        """Its columns in `results`."""
        options = self.given.model_dump(
            exclude_defaults=True, exclude=_COLUMNS | {"source", "name", "examples"}
        )
        if ids := options.get("exclude_ids"):
            options["exclude_ids"] = {"count": len(ids), "digest": digest(ids)}
        return self.given.model_dump(include=_COLUMNS) | {
            "text_field": fields.content_field(self.given),
            "shots": self.given.shots if self.given.task else None,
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


def find_corpus(
    corpus: Corpus, at: Location | None = None, *, only_text: bool = False
) -> CorpusFiles:
    """`at` is its place, if the caller has that.

    `only_text` is for training text, whose plain files are streamed and have no documents.
    """
    corpus = corpus.model_copy(update={"exclude_ids": _excluded(corpus)})
    corpus = spelled_out(corpus) if (is_remote := is_on_hub(corpus)) else corpus
    name, location, files, sums = _on_hub(corpus) if is_remote else _elsewhere(corpus, at)
    if is_streamed := only_text and all(file.format == "text" for file in files):
        as_lines = {"document_per": "line", "input_field": None}
        corpus = corpus.model_copy(update=dict.fromkeys(_TEXT_FIELDS) | as_lines)
    _check(location, files, corpus)
    _check_no_copies(files)
    corpus = (
        corpus if is_streamed and files[0].size > limits.RECORD_BYTES else _decided(corpus, files)
    )
    if not corpus.task:  # flags reach every corpus of a job
        is_for_shots = corpus.shots and not (corpus.sample or corpus.sample_per_domain)
        corpus = corpus.model_copy(update=_NO_TASK | ({"seed": 0} if is_for_shots else {}))
    name = corpus.name or name
    name += shots_in_name(corpus) if corpus.name in (None, corpus.task) else ""
    fingerprint = _fingerprint(corpus, files, sums)
    reading = corpus.model_dump(include=_OF_TEXTS | {n for n in _IF_SET if getattr(corpus, n)})
    texts = digest([[file.format for file in files], sums, reading])
    return CorpusFiles(name, location, corpus, files, fingerprint, texts[:16])


def shots_in_name(corpus: Corpus) -> str:
    seed = f", seed {corpus.seed}" if corpus.seed else ""
    return f" ({corpus.shots}-shot{seed})" if corpus.shots else ""


def _on_hub(corpus: Corpus) -> Listed:
    found = hub.find(corpus)
    files = _in_folder(found.root, {path: size for path, (size, _) in found.files.items()}, corpus)
    known = {found.root / path: checksum for path, (_, checksum) in found.files.items()}
    return found.name, found.root, files, _sums(files, lambda some: [known[one] for one in some])


def _elsewhere(corpus: Corpus, at: Location | None = None) -> Listed:
    location = at or Location.parse(str(corpus.source))
    files = _stored(location, corpus)
    return _default_name(location, corpus), location, files, _sums(files, checksums)


def _files_of(corpus: Corpus) -> tuple[CorpusFile, ...]:
    return (_on_hub(spelled_out(corpus)) if is_on_hub(corpus) else _elsewhere(corpus))[2]


def _stored(location: Location, corpus: Corpus) -> tuple[CorpusFile, ...]:
    if corpus.config or corpus.revision:
        raise InputError(f"{location} is not on the hub. Remove its config and revision.")
    # Megatron's pair also goes by its index, or by its name without an ending.
    stem = location.url.removesuffix(".idx").removesuffix(".bin")
    data, index = (replace(location, url=stem + ending) for ending in (".bin", ".idx"))
    is_pair = corpus.format != "text" and data.size() is not None and index.size() is not None
    is_pair = is_pair and (location in (data, index) or not location.exists())
    if (size := (data if is_pair else location).size()) is None:
        return _in_folder(*folders.list_folder(location, corpus.split), corpus)
    if corpus.split:
        raise InputError(f"{location} has no splits. Remove --split.")
    return (_with_index(CorpusFile.at(data if is_pair else location, size, None, corpus)),)


def _in_folder(folder: Location, sizes: dict[str, int], corpus: Corpus) -> tuple[CorpusFile, ...]:
    names = list(sizes) if corpus.format == "text" else folders.without_notes(list(sizes))
    listed = {(folder / n).url: size for n, size in sizes.items()} if is_on_hub(corpus) else None
    files = [_with_index(CorpusFile.at(folder / n, sizes[n], n, corpus), listed) for n in names]
    indexes = {file.index.location for file in files if file.index}
    return tuple(file for file in files if file.location not in indexes)


def _with_index(file: CorpusFile, listed: Mapping[str, int] | None = None) -> CorpusFile:
    """`listed` holds the sizes of files on the hub."""
    if file.format != "tokens" or not file.location.name.endswith(".bin"):
        return file
    index = file.location.parent / f"{file.location.name.removesuffix('.bin')}.idx"
    size = index.size() if listed is None else listed.get(index.url)
    return file if size is None else replace(file, index=replace(file, location=index, size=size))


def _sums(files: tuple[CorpusFile, ...], of: Callable[[list[Location]], list[str]]) -> list[str]:
    """One for each file, which covers its index too."""
    indexes = iter(of([file.index.location for file in files if file.index]))
    own = zip(files, of([file.location for file in files]), strict=True)
    return [checksum + (next(indexes) if file.index else "") for file, checksum in own]


def _check(location: Location, files: tuple[CorpusFile, ...], corpus: Corpus) -> None:
    if not any(file.size for file in files):
        raise InputError(f"{location} is empty. Give a corpus that holds text.")
    if corpus.token_dtype or any(file.format == "tokens" for file in files):
        _check_ids(location, files, corpus)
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


def _check_ids(location: Location, files: tuple[CorpusFile, ...], corpus: Corpus) -> None:
    for other in (file.location for file in files if file.format != "tokens"):
        raise InputError(
            f"{other} is not named as a file of token ids is. Choose files with a glob, such as "
            "'FOLDER/*.bin', give --format tokens, or remove --token-dtype."
        )
    if fields.are_named(corpus):
        raise InputError(f"{location} holds token ids, which have no fields. Name none.")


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
    if files[0].format == "tokens":
        for piece in pieces:
            next(read_records(piece, corpus), None)  # which checks its layout
        return corpus
    if fields.is_undecided(corpus) or corpus.completion_field:
        records = (record for piece in pieces for _, record in read_records(piece, corpus))
        firsts = itertools.islice(records, _MOST_SKIPPED if corpus.skip_broken else 1)
        whole = (one for one in firsts if isinstance(one, dict) and fields.has_content(one, corpus))
        first = {} if files[0].format == "text" else next(whole, {})
        corpus = fields.decided(corpus, first) if fields.is_undecided(corpus) else corpus
        corpus = fields.with_chats(corpus, first) if first else corpus
    if corpus.task:
        corpus = task_listing.settled(corpus, files, _files_of)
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
