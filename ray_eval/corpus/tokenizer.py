"""Turns text into token ids, and ids back into text."""

import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from ray_eval.core.fingerprints import digest
from ray_eval.corpus import long_texts
from ray_eval.corpus.chat_templates import ChatTemplate
from ray_eval.corpus.encoded import Encoded, Narrow, bounds_of, bytes_and_chars, narrowed
from ray_eval.corpus.fidelity import Auditor
from ray_eval.corpus.long_texts import Pass
from ray_eval.spec.windows import Ints, Mask, Specials

_TEXTS_AT_ONCE = 512
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
# A byte-level vocabulary writes a printable byte as itself, and the others from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = {chr(byte): byte for byte in range(256)} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)
}


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer as Transformers sets it up, in a form that runs without Transformers."""

    definition: str
    specials: Specials
    adds_before: tuple[int, ...]
    """The special tokens that it adds by default, other than BOS."""
    adds_after: tuple[int, ...]
    fingerprint: str
    chat_template: ChatTemplate | None
    chat_specials: Specials
    """The special tokens for a chat, whose only prefix is a BOS that its template opens with."""
    alphabet: str | None = None
    """The only characters that it knows, if it would drop others."""

    def encode(
        self,
        texts: list[str],
        *,
        parse_special_tokens: bool,
        on_progress: Callable[[float], None] = lambda _: None,
    ) -> Encoded:
        """Tokenizes, and adds no special token. `on_progress` gets the done part of a long text."""
        backend = _load(self).backend
        backend.encode_special_tokens = not parse_special_tokens
        if not texts:
            return self._encode_whole([])
        parts: list[Encoded] = []
        for is_long, group in itertools.groupby(texts, lambda t: len(t) > long_texts.CHUNK_CHARS):
            if is_long:
                for text in group:
                    parts += self._encode_in_chunks(text, on_progress)
            else:
                parts.append(self._encode_whole(list(group)))
        return parts[0] if len(parts) == 1 else Encoded.concatenate(parts)

    def ids_of(self, texts: list[str]) -> Iterator[Narrow]:
        """Yields the ids that `encode` gives with special tokens parsed, several times as fast."""
        backend = _load(self).backend
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            backend.encode_special_tokens = False
            batch = texts[start : start + _TEXTS_AT_ONCE]
            for encoding in backend.encode_batch_fast(batch, add_special_tokens=False):
                yield np.array(encoding.ids, np.int32)

    def decode(self, ids: Iterable[int]) -> str:
        backend = _load(self).backend
        return str(backend.decode([int(token) for token in ids], skip_special_tokens=False))

    def decode_next(self, before: Sequence[int], *tokens: int) -> tuple[str, str]:
        """Returns the text of `before`, and the text that the tokens add to it.

        Decoded alone, they might lose a leading space.
        """
        longer = self.decode([*before, *tokens])
        shared = os.path.commonprefix([self.decode(before), longer])  # noqa: RUF071 (not paths)
        return shared, longer[len(shared) :] or self.decode(tokens)

    def continues(self, ids: Ints) -> Mask:
        """Says which of these tokens begin inside a character."""
        return _load(self).continuing[ids] > 0

    def vocabulary(self) -> dict[int, str | None]:
        """Returns the tokens by id, without a GGUF file's padding.

        Added tokens are None, since the same one is not always written the same way.
        """
        backend = _load(self).backend
        added = backend.get_added_tokens_decoder()
        return {
            token_id: None if token_id in added else token
            for token, token_id in backend.get_vocab().items()
            if token != f"[PAD{token_id}]"
        }

    def added_tokens(self) -> list[str]:
        return [token.content for token in _load(self).backend.get_added_tokens_decoder().values()]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Tokenizer":
        saved = json.loads(text)
        template = saved["chat_template"]
        if template:
            special_tokens = tuple((name, token) for name, token in template["special_tokens"])
            template = ChatTemplate(template["source"], special_tokens, template.get("tool_source"))
        return cls(
            definition=saved["definition"],
            specials=Specials(**saved["specials"]),
            adds_before=tuple(saved["adds_before"]),
            adds_after=tuple(saved["adds_after"]),
            fingerprint=saved["fingerprint"],
            chat_template=template,
            chat_specials=Specials(**saved["chat_specials"]),
            alphabet=saved["alphabet"],
        )

    def _encode_whole(self, texts: list[str]) -> Encoded:
        lengths, tokens = _run(_load(self).backend, texts)
        return self._measure(texts, lengths, tokens)

    def _encode_in_chunks(self, text: str, on_progress: Callable[[float], None]) -> list[Encoded]:
        """Returns parts that concatenate to one text: only the last has a length, that of all."""
        backend = _load(self).backend
        is_greedy = isinstance(backend.model, tokenizers.models.BPE)
        parts = []
        chars_done = 0
        for chunk, tokens in long_texts.chunks(text, lambda t: _run(backend, [t])[1], is_greedy):
            part = self._measure([chunk], np.array([len(tokens.ids)]), tokens)
            parts.append(replace(part, lengths=np.zeros(0, np.int64)))
            chars_done += len(chunk)
            on_progress(chars_done / len(text))
        length = sum(len(part.ids) for part in parts)
        parts[-1] = replace(parts[-1], lengths=np.array([length], np.int64))
        return parts

    def _measure(self, texts: list[str], lengths: Ints, tokens: Pass) -> Encoded:
        """Gives each token its bytes and characters, and counts what the tokenizer lost."""
        loaded = _load(self)
        raw_sizes = loaded.raw_sizes[tokens.ids]
        continuing = loaded.continuing[tokens.ids]
        text_starts = bounds_of([len(text) for text in texts])[:-1]
        end_to_end = tokens.offsets + np.repeat(text_starts, lengths)[:, None]
        fidelity = loaded.auditor.audit(texts, tokens.ids, end_to_end, raw_sizes)
        # A text that yields no token has nothing to give its bytes to.
        kept = [text for text, length in zip(texts, lengths, strict=True) if length]
        sizes, chars = bytes_and_chars(
            kept, lengths[lengths > 0], tokens.offsets, raw_sizes, continuing
        )
        ids = tokens.ids.astype(np.int32)
        return Encoded(lengths, ids, narrowed(sizes), narrowed(chars), fidelity=fidelity)


@dataclass(frozen=True)
class HeldTokenizer:
    """A tokenizer that a Python program gave, and that no file stands for."""

    name: str
    held: Tokenizer

    def __str__(self) -> str:
        return self.name

    @property
    def fingerprint(self) -> str:
        template = self.held.chat_template
        return digest([self.held.fingerprint, asdict(template) if template else None])

    def tokenizer(self) -> Tokenizer:
        return self.held


@dataclass(frozen=True)
class CharacterTable:
    """A tokenizer that is given as an id for each character."""

    ids: dict[str, int]
    """The entries `<bos>` and `<eos>` are those tokens. Other long entries are never used."""

    def __str__(self) -> str:
        return f"a table of {len(self.ids)} characters"

    @property
    def fingerprint(self) -> str:
        return digest(self.ids)

    def tokenizer(self) -> Tokenizer:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(self.ids, []))
        backend.decoder = tokenizers.decoders.Fuse()
        specials = Specials(self.ids.get("<bos>"), self.ids.get("<eos>"), adds_bos=False)
        return Tokenizer(
            definition=json.dumps(json.loads(backend.to_str())),
            specials=specials,
            adds_before=(),
            adds_after=(),
            fingerprint=self.fingerprint,
            chat_template=None,
            chat_specials=specials,
            alphabet="".join(entry for entry in self.ids if len(entry) == 1),
        )


def raw_bytes(backend: Any, definition: dict[str, Any]) -> dict[int, bytes]:
    """Returns the bytes of the tokens that stand for bytes, and not for characters."""
    is_byte_level = _is_byte_level(definition)
    added = backend.get_added_tokens_decoder()
    found = {}
    for token, token_id in backend.get_vocab().items():
        if is_byte_level and token_id not in added:
            found[token_id] = bytes(_BYTE_OF_LETTER.get(letter, 0) for letter in token)
        elif definition["model"].get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", token):
            found[token_id] = bytes.fromhex(token[3:5])
    return found


class _Loaded(NamedTuple):
    backend: tokenizers.Tokenizer
    raw_sizes: Ints
    """By id, the size of a token that is raw bytes, and zero for any other."""
    continuing: Ints
    """By id, how many of such a token's first bytes continue a character."""
    auditor: Auditor


@functools.lru_cache(maxsize=2)
def _load(tokenizer: Tokenizer) -> _Loaded:
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    definition = json.loads(tokenizer.definition)
    raw_sizes = np.zeros(max(backend.get_vocab().values()) + 1, np.int64)
    continuing = np.zeros_like(raw_sizes)
    for token_id, raw in raw_bytes(backend, definition).items():
        raw_sizes[token_id] = len(raw)
        continuing[token_id] = len(raw) - len(raw.lstrip(_CONTINUATION_BYTES))
    auditor = Auditor.of(backend, definition, _is_byte_level(definition))
    return _Loaded(backend, raw_sizes, continuing, auditor)


def _run(backend: Any, texts: list[str]) -> tuple[Ints, Pass]:
    """Returns how many tokens each text has, and all of them with offsets in their own texts."""
    encodings = backend.encode_batch(texts, add_special_tokens=False)
    lengths = np.array([len(encoding) for encoding in encodings], np.int64)
    flatten = itertools.chain.from_iterable
    ids = np.fromiter(flatten(encoding.ids for encoding in encodings), np.int64)
    offsets = np.fromiter(flatten(flatten(encoding.offsets for encoding in encodings)), np.int64)
    return lengths, Pass(ids, offsets.reshape(-1, 2))


def _is_byte_level(definition: dict[str, Any]) -> bool:
    steps = json.dumps([definition["normalizer"], definition["pre_tokenizer"]])
    return '"type": "ByteLevel"' in steps
