"""Makes documents of token ids. Their text is the bytes that the ids stand for."""

import functools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields, token_fields
from ray_eval.corpus.backend import PROBE_TEXT
from ray_eval.corpus.documents import Document, make_document
from ray_eval.corpus.encoded import Encoded, narrowed
from ray_eval.corpus.fidelity import Fidelity
from ray_eval.corpus.fields import Record
from ray_eval.corpus.streams import Place
from ray_eval.corpus.token_rows import DocumentIds, read_row
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.spec.job import Corpus
from ray_eval.spec.windows import Ints, Mask, Reading

MAX_FOREIGN_SHARE = 0.03  # Another real tokenizer gives 0.08 or more, and the right one 0.

_SAMPLE_IDS = 2000
_FEWEST_SAMPLE_IDS = 200
_IDS_AT_ONCE = 2**20
_WORD = re.compile(r"[^\W\d]{4,}")
_FEWEST_WORDS = 8
_DELIMITER = re.compile(
    r"(begin|start|end)of(text|sentence|sequence|doc|document)|(bos|eos|eod|pad)(token)?|s|padding"
    r"|finetunerightpad(id)?"
)


class TokenCorpus(Corpus):
    """A corpus of ids, with all that it takes to read it."""

    # These have no declared types, or pydantic would take them apart.
    tokenizer: Any
    reading: Any

    @classmethod
    def of(cls, corpus: Corpus, tokenizer: Tokenizer, reading: Reading) -> "TokenCorpus":
        return cls.model_construct(**dict(corpus), tokenizer=tokenizer, reading=reading)

    @property
    def bos_and_eos(self) -> list[int]:
        specials = self.tokenizer.specials
        return [token for token in (specials.bos, specials.eos) if token is not None]

    @property
    def separators(self) -> list[int]:
        """Returns the ids that are known to stand between documents."""
        return self.bos_and_eos + token_bytes(self.tokenizer).delimiters


@dataclass(frozen=True, eq=False)
class TokenBytes:
    """The bytes that each token stands for. Its lists and arrays are indexed by token id."""

    by_id: list[bytes]
    """A special token stands for no text, and has no bytes."""
    sizes: Ints
    is_known: Mask
    is_lossy: Mask
    """Whether the text that gave the token cannot be recovered from it."""
    adds_space: bool
    """Whether the tokenizer puts a space before a text."""
    specials: list[int]
    delimiters: list[int]
    """The special tokens whose names say that they begin, end or pad a text."""

    def decode(self, ids: Ints, scored: Mask | None) -> tuple[str, Encoded]:
        """Returns the text of one document's scored ids, and each id's share of it."""
        sizes = self.sizes[ids]
        raw = self.join(ids if scored is None else ids[scored])
        if self.adds_space and raw:
            first = (sizes > 0).argmax()
            if self.by_id[ids[first]].startswith(b" "):
                sizes[first] -= 1
                if scored is None or scored[first]:
                    raw = raw[1:]
        if scored is not None:
            sizes[~scored] = 0

        # A character counts with its last byte.
        is_not_last = np.frombuffer(raw, np.uint8)[1:] & 0xC0 == 0x80
        owners = np.cumsum(sizes).searchsorted(np.flatnonzero(is_not_last), "right")
        chars = sizes - np.bincount(owners, minlength=len(ids))
        encoded = Encoded(
            lengths=np.array([len(ids)]),
            ids=ids.astype(np.int32),
            bytes=narrowed(sizes),
            chars=narrowed(chars),
            scored=scored,
            fidelity=Fidelity(read=len(raw), lost=int(sizes[self.is_lossy[ids]].sum())),
        )
        return raw.decode(errors="replace"), encoded

    def join(self, ids: Ints) -> bytes:
        blocks = []
        for start in range(0, len(ids), _IDS_AT_ONCE):  # One list of all ids may take gigabytes.
            block = ids[start : start + _IDS_AT_ONCE].tolist()
            blocks.append(b"".join(map(self.by_id.__getitem__, block)))
        return b"".join(blocks)


@functools.lru_cache(maxsize=2)
def token_bytes(tokenizer: Tokenizer) -> TokenBytes:
    backend = tokenizer.backend
    unknown = backend.unknown_id
    specials = {tokenizer.specials.bos, tokenizer.specials.eos} | (backend.special_ids - {unknown})

    by_id = [b""] * (max(backend.tokens) + 1)
    for token_id in backend.tokens:
        if token_id not in specials:
            by_id[token_id] = backend.bytes_of(token_id)
    is_known = np.zeros(len(by_id), bool)
    is_known[list(backend.tokens)] = True

    is_lossy = np.zeros(len(by_id), bool)
    if unknown is not None:
        is_lossy[unknown] = True
    probe = b"".join(by_id[token_id] for token_id in backend.probe_ids())
    if not tokenizer.alphabet and probe.removeprefix(b" ") != PROBE_TEXT.encode():
        is_lossy[:] = True  # WordPiece's ids, for one, do not say where the text had spaces.
    sizes = np.array([len(raw) for raw in by_id])
    names = {token_id: token for token_id, token in backend.tokens.items() if token_id in specials}
    delimiters = [token_id for token_id, name in names.items() if _is_delimiter(name)]
    adds_space = probe.startswith(b" a")
    return TokenBytes(by_id, sizes, is_known, is_lossy, adds_space, list(names), delimiters)


def make_token_documents(record: Any, place: Place, corpus: Corpus) -> list[Document]:
    """Makes the documents of a row, or of a file's bare ids. With no tokenizer, it only checks."""
    is_bare = isinstance(record, np.ndarray)
    document = make_document("" if is_bare else record, place, corpus)
    parts = [DocumentIds(record, None)] if is_bare else read_row(record, corpus.tokens_field or "")
    if not isinstance(corpus, TokenCorpus):
        return [document]
    if not is_bare:  # A file's reader checks its own ids.
        ids = np.concatenate([part.ids for part in parts])
        _check_against_tokenizer(ids, record, corpus)

    documents = []
    for number, part in enumerate(parts):
        text, tokens = token_bytes(corpus.tokenizer).decode(*_for_protocol(part, corpus))
        name = document.id
        if name is not None and len(parts) > 1:
            name += f"/{number}"
        documents.append(
            document._replace(text=text, tokens=tokens, id=name, rows=0 if number else 1)
        )
    return documents


def unknown_id_message(ids: Ints, corpus: TokenCorpus, start: int = 0) -> str | None:
    """Describes the first id that the tokenizer does not have. `start` is their place in a file."""
    is_known = token_bytes(corpus.tokenizer).is_known
    is_bad = (ids < 0) | (ids >= len(is_known)) | ~is_known.take(ids, mode="clip")
    if not is_bad.any():
        return None
    first = is_bad.argmax()
    also = ", and check --token-dtype" if corpus.token_dtype else ""
    return (
        f"token {start + first:,} has the id {ids[first]:,}, which is not among the tokenizer's "
        f"{len(is_known):,}. Name the tokenizer that wrote it with --tokenizer{also}."
    )


def foreign_share(documents: Iterable[Document], tokenizer: Tokenizer) -> float:
    """Returns the share of the first ids that the tokenizer would not make of their own text."""
    given: Counter[int] = Counter()
    remade: Counter[int] = Counter()
    for document in documents:
        if not document.tokens:
            continue
        head = slice(_SAMPLE_IDS)
        tokens = document.tokens
        is_in_text = (tokens.bytes[head] > 0) & (np.cumsum(tokens.chars[head]) <= _SAMPLE_IDS)
        given.update(tokens.ids[head][is_in_text].tolist())
        encoded = tokenizer.encode([document.text[head]], parse_special_tokens=False)
        remade.update(encoded.ids.tolist())
        if given.total() >= _SAMPLE_IDS:
            break
    if given.total() < _FEWEST_SAMPLE_IDS:
        return 0
    return (given - remade).total() / given.total()


def _check_against_tokenizer(ids: Ints, record: Record, corpus: TokenCorpus) -> None:
    """Refuses ids that the tokenizer lacks, or reads as nothing like the text beside them."""
    fault = unknown_id_message(ids, corpus)
    if fault:
        raise InputError(fault)
    texts = {name: fields.get(record, name, None) for name in token_fields.TEXTS}
    texts = {name: text for name, text in texts.items() if text}
    if not texts or not token_fields.marks_ids(record):
        return
    # The ids may be cut short, or have a template round the text, so one word in common will do.
    decoded = token_bytes(corpus.tokenizer).join(ids).decode(errors="replace")
    words = _WORD.findall(decoded.casefold())
    beside = str(list(texts.values())).casefold()
    given = set(_WORD.findall(beside))
    if min(len(words), len(given)) >= _FEWEST_WORDS and given.isdisjoint(words):
        name = next(iter(texts))
        raise InputError(
            f"its ids decode to {decoded[:40]!r}, which is nothing like its {name}. Name the "
            "tokenizer that wrote them with --tokenizer, or score the text with flags such as "
            "--text-field."
        )


def _for_protocol(document: DocumentIds, corpus: TokenCorpus) -> tuple[Ints, Mask | None]:
    ids, scored = document
    if scored is not None and corpus.reading.join != "none":
        if not scored[1:].all():  # A trainer never scores the first label.
            raise InputError(
                "its labels leave out some ids, or a mask does, and this protocol would "
                "concatenate the rows. Use one that keeps documents apart, such as sliding."
            )
        scored = None
    if corpus.reading.is_one_document:
        return ids, scored
    return _strip_specials(ids, scored, corpus)


def _strip_specials(
    ids: Ints, scored: Mask | None, corpus: TokenCorpus
) -> tuple[Ints, Mask | None]:
    """Removes the special tokens round a document, since the protocol adds its own."""
    leading = corpus.separators if scored is None else corpus.bos_and_eos
    start = 0
    while start < len(ids) and ids[start] in leading:
        start += 1
    if scored is not None:  # The labels decide whether a final EOS is scored.
        return ids[start:], scored[start:]
    sizes = token_bytes(corpus.tokenizer).sizes
    end = len(ids)
    while end > start and sizes[ids[end - 1]] == 0:
        end -= 1
    return ids[start:end], None


def _is_delimiter(name: str) -> bool:
    return bool(_DELIMITER.fullmatch(re.sub("[^a-z0-9]", "", name.lower())))
