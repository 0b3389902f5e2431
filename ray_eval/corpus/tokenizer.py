"""Text becomes token ids, and ids become text again."""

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
from ray_eval.corpus.chats import ChatTemplate
from ray_eval.corpus.encoded import Encoded, narrowed, share_out
from ray_eval.corpus.fidelity import Auditor
from ray_eval.spec.windows import Ints, Mask, Specials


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
    """A chat gets no prefix but the BOS that its template opens with."""
    alphabet: str | None = None
    """The only characters that it knows, if it would drop others."""

    def encode(
        self,
        texts: list[str],
        *,
        parse_special_tokens: bool,
        on_progress: Callable[[float], None] = lambda _: None,
    ) -> Encoded:
        """Adds no special token. `on_progress` hears what share of a long text is done."""
        backend = _load(self).backend
        backend.encode_special_tokens = not parse_special_tokens
        parts: list[Encoded] = []
        for is_long, run in itertools.groupby(texts, lambda t: len(t) > long_texts.STRETCH_CHARS):
            if is_long:
                parts += (one for text in run for one in self._stretches(text, on_progress))
            else:
                some = list(run)
                parts.append(self._encoded(some, *_passes(backend, some)))
        parts = parts or [self._encoded([], *_passes(backend, []))]
        return parts[0] if len(parts) == 1 else Encoded.joined(parts)

    def ids_of(self, texts: list[str]) -> list[Ints]:
        """As `encode` gives them with special tokens parsed, and several times as fast."""
        backend = _load(self).backend
        backend.encode_special_tokens = False
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int64) for encoding in encodings]

    def _stretches(self, text: str, on_progress: Callable[[float], None]) -> Iterator[Encoded]:
        """Of one long text. Only the last has a length, which is that of them all."""
        backend, done, count = _load(self).backend, 0, 0
        is_greedy = isinstance(backend.model, tokenizers.models.BPE)
        found = long_texts.stretches(text, lambda one: _passes(backend, [one])[1], is_greedy)
        for stretch, tokens in found:
            done, count = done + len(stretch), count + len(tokens.ids)
            encoded = self._encoded([stretch], np.array([len(tokens.ids)]), tokens)
            yield replace(encoded, lengths=np.array([count] * (done == len(text)), np.int64))
            on_progress(done / len(text))

    def _encoded(self, texts: list[str], lengths: Ints, tokens: long_texts.Pass) -> Encoded:
        _, vocabulary, auditor = _load(self)
        facts, sizes = vocabulary[:, tokens.ids], np.array([len(text) for text in texts], np.int64)
        end_to_end = tokens.offsets + np.repeat(np.cumsum(sizes) - sizes, lengths)[:, None]
        fidelity = auditor.audit(texts, tokens.ids, end_to_end, facts[0])
        # A text that yields no token has no bytes to hand out.
        kept = [text for text, length in zip(texts, lengths, strict=True) if length]
        shares = share_out(kept, lengths[lengths > 0], tokens.offsets, facts)
        in_bytes, in_chars = map(narrowed, shares)
        return Encoded(lengths, tokens.ids.astype(np.int32), in_bytes, in_chars, fidelity=fidelity)

    def decode(self, ids: Iterable[int]) -> str:
        return str(
            _load(self).backend.decode([int(token) for token in ids], skip_special_tokens=False)
        )

    def spell_next(self, before: Sequence[int], *tokens: int) -> tuple[str, str]:
        """The text before some tokens, and what they add, which alone might lose a first space."""
        text, longer = self.decode(before), self.decode([*before, *tokens])
        shared = os.path.commonprefix([text, longer])  # noqa: RUF071 (these are no paths)
        return shared, longer[len(shared) :] or self.decode(tokens)

    def continues(self, ids: Ints) -> Mask:
        """Which of these tokens begin inside a character."""
        return np.asarray(_load(self).facts[1, ids] > 0)

    def vocabulary(self) -> dict[int, str | None]:
        """Without a GGUF file's padding. Added tokens are None: their spelling is not reliable."""
        backend = _load(self).backend
        added = backend.get_added_tokens_decoder()
        return {
            token_id: None if token_id in added else token
            for token, token_id in backend.get_vocab().items()
            if token != f"[PAD{token_id}]"
        }

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Tokenizer":
        saved = json.loads(text)
        frame = tuple(saved["adds_before"]), tuple(saved["adds_after"])
        if template := saved["chat_template"]:
            named = tuple(map(tuple, template["special_tokens"]))
            template = ChatTemplate(template["source"], named, template.get("tool_source"))
        specials, chat_specials = (Specials(**saved[key]) for key in ("specials", "chat_specials"))
        definition, fingerprint = saved["definition"], saved["fingerprint"]
        return cls(
            definition, specials, *frame, fingerprint, template, chat_specials, saved["alphabet"]
        )


@dataclass(frozen=True)
class HeldTokenizer:
    """One that a Python program gave, and that no file stands for."""

    name: str
    held: Tokenizer

    def __str__(self) -> str:
        return self.name

    @property
    def fingerprint(self) -> str:
        template = self.held.chat_template
        return digest([self.held.fingerprint, template and asdict(template)])

    def tokenizer(self) -> Tokenizer:
        return self.held


def _passes(backend: Any, texts: list[str]) -> tuple[Ints, long_texts.Pass]:
    """How many tokens each text has, and all of them, with offsets in their own texts."""
    encodings = backend.encode_batch(texts, add_special_tokens=False)
    lengths = np.array([len(encoding) for encoding in encodings], np.int64)
    flatten = itertools.chain.from_iterable
    ids = np.fromiter(flatten(e.ids for e in encodings), np.int64)
    offsets = np.fromiter(flatten(flatten(e.offsets for e in encodings)), np.int64)
    return lengths, long_texts.Pass(ids, offsets.reshape(-1, 2))


class _Loaded(NamedTuple):
    backend: tokenizers.Tokenizer
    facts: Ints
    """Two by token id, which are zero unless the token is raw bytes: how many it has, and how
    many of its first ones continue a character."""
    auditor: Auditor


@functools.lru_cache(maxsize=2)
def _load(tokenizer: Tokenizer) -> _Loaded:
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    definition = json.loads(tokenizer.definition)
    facts = np.zeros((2, max(backend.get_vocab().values()) + 1), np.int64)
    for token_id, raw in raw_bytes(backend, definition).items():
        facts[:, token_id] = len(raw), len(raw) - len(raw.lstrip(_CONTINUATION_BYTES))
    return _Loaded(backend, facts, Auditor.of(backend, definition, _is_byte_level(definition)))


def raw_bytes(backend: Any, definition: dict[str, Any]) -> dict[int, bytes]:
    """Of the tokens that stand for bytes, and not for characters."""
    is_byte_level, added = _is_byte_level(definition), backend.get_added_tokens_decoder()
    found = {}
    for token, token_id in backend.get_vocab().items():
        if is_byte_level and token_id not in added:
            found[token_id] = bytes(_BYTE_OF_LETTER.get(letter, 0) for letter in token)
        elif definition["model"].get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", token):
            found[token_id] = bytes.fromhex(token[3:5])
    return found


def _is_byte_level(definition: dict[str, Any]) -> bool:
    steps = json.dumps([definition["normalizer"], definition["pre_tokenizer"]])
    return '"type": "ByteLevel"' in steps


_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = {chr(byte): byte for byte in range(256)} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)
}
