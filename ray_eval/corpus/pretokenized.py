"""Documents that come as token ids. Their text is what the tokenizer spells."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields
from ray_eval.corpus.documents import Document, Place, document_of
from ray_eval.corpus.encoded import Encoded
from ray_eval.corpus.spelling import spelling_of
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.spec.job import Corpus
from ray_eval.spec.windows import Ints, Mask, Reading

NOT_SCORED = -100
MOST_UNLIKE = 0.03  # another real tokenizer gives 0.08 or more, and the right one 0
_SAMPLE, _LEAST_SAMPLE = 2000, 200  # ids


class TokenCorpus(Corpus):
    """A corpus of ids, with all that it takes to read it."""

    tokenizer: Any
    """Not declared, or pydantic would take it apart."""
    reading: Any

    @classmethod
    def of(cls, corpus: Corpus, tokenizer: Tokenizer, reading: Reading) -> "TokenCorpus":
        return cls.model_construct(**dict(corpus), tokenizer=tokenizer, reading=reading)

    @property
    def separators(self) -> list[int]:
        specials = self.tokenizer.specials
        return [token for token in (specials.bos, specials.eos) if token is not None]


def document_of_ids(record: Any, place: Place, corpus: Corpus) -> Document:
    """Of a row, or of the bare ids that a file gave. Without the tokenizer it is only checked."""
    is_bare = isinstance(record, np.ndarray)
    document = document_of("" if is_bare else record, place, corpus)
    ids, scored = (record, None) if is_bare else _ids_in(record, corpus)
    if not isinstance(corpus, TokenCorpus):
        return document
    if not is_bare and (fault := unknown_id(ids, corpus)):
        raise InputError(fault)
    text, tokens = _spelled(ids, scored, corpus)
    return document._replace(text=text, tokens=tokens)


def _ids_in(record: dict[str, Any], corpus: Corpus) -> tuple[Ints, Mask | None]:
    """A row's ids without their padding, and which of them its labels score."""
    ids = _numbers(record, corpus.tokens_field or "")
    labels, mask = (_beside(record, name, ids) for name in fields.BESIDE_IDS)
    scored = None if labels is None else labels != NOT_SCORED
    if labels is not None and (labels != ids)[scored].any():
        raise InputError(
            f"its labels are neither its ids nor {NOT_SCORED}. Give labels that are not shifted."
        )
    if mask is None:
        return ids, scored
    (kept,) = mask.nonzero()
    if mask.max(initial=0) > 1 or (np.diff(kept) > 1).any():
        raise InputError(
            "its attention_mask is more than padding at the ends. Give one document in each row."
        )
    return ids[kept], None if scored is None else scored[kept]


def _spelled(ids: Ints, scored: Mask | None, corpus: TokenCorpus) -> tuple[str, Encoded]:
    """The tokens that frame a document are taken off, where the protocol puts on its own."""
    spelling, joins = spelling_of(corpus.tokenizer), corpus.reading.join != "none"
    if scored is not None and joins:
        if not scored[1:].all():  # a trainer scores no first label
            raise InputError(
                "its labels leave out some ids, and this protocol would concatenate the rows. Use "
                "one that keeps documents apart, such as sliding."
            )
        scored = None
    if not corpus.reading.is_one_document:
        start, end = 0, len(ids)
        while start < end and ids[start] in corpus.separators:
            start += 1
        while start < end and scored is None and not spelling.sizes[ids[end - 1]]:
            end -= 1
        ids, scored = ids[start:end], None if scored is None else scored[start:]
    return spelling.spell(ids, scored)


def unknown_id(ids: Ints, corpus: TokenCorpus, start: int = 0) -> str | None:
    """What to say of the first that the tokenizer lacks. `start` is their place in a file."""
    is_known = spelling_of(corpus.tokenizer).is_known
    is_bad = (ids < 0) | (ids >= len(is_known)) | ~is_known.take(ids, mode="clip")
    if not is_bad.any():
        return None
    place, token, size = start + is_bad.argmax(), ids[is_bad][0], len(is_known)
    return (
        f"token {place:,} has the id {token:,}, which is not among the tokenizer's {size:,}. Name "
        "the tokenizer that wrote it with --tokenizer"
        + (", and check --token-dtype." if corpus.token_dtype else ".")
    )


def unlike_share(documents: Iterable[Document], tokenizer: Tokenizer) -> float:
    """Of the first ids, those that the tokenizer would not make of the text that they encode."""
    given, made = Counter[int](), Counter[int]()
    for text, tokens in ((one.text[:_SAMPLE], one.tokens) for one in documents if one.tokens):
        ends = np.cumsum(tokens.chars[:_SAMPLE])
        given.update(
            tokens.ids[:_SAMPLE][(tokens.bytes[:_SAMPLE] > 0) & (ends <= _SAMPLE)].tolist()
        )
        made.update(tokenizer.encode([text], parse_special_tokens=False).ids.tolist())
        if given.total() >= _SAMPLE:
            break
    return (given - made).total() / given.total() if given.total() >= _LEAST_SAMPLE else 0


def _numbers(record: dict[str, Any], name: str) -> Ints:
    found = fields.get(record, name)
    if isinstance(found, list | None) and set(map(type, found or ())) <= {int}:
        try:
            return np.array(found or (), np.int64)
        except OverflowError:
            pass
    raise InputError(
        f"the field {name!r} is not a list of whole numbers. Fix the record, or name another "
        "field with --tokens-field."
    )


def _beside(record: dict[str, Any], name: str, ids: Ints) -> Ints | None:
    if fields.get(record, name, None) is None:
        return None
    if len(found := _numbers(record, name)) != len(ids):
        raise InputError(f"it has {len(ids):,} ids, and {name} has {len(found):,}. Fix it.")
    return found
