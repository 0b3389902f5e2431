"""Turns text into token ids, and ids back into text."""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import tokenizers

from ray_eval.core.fingerprints import digest
from ray_eval.corpus import long_texts
from ray_eval.corpus.backend import CONTINUATION_BYTES, Backend
from ray_eval.corpus.chat_templates import ChatTemplate
from ray_eval.corpus.encoded import Encoded, Narrow, bounds_of, bytes_and_chars, narrowed
from ray_eval.corpus.llama_cpp.backend import LlamaCppBackend
from ray_eval.corpus.long_texts import Pass
from ray_eval.corpus.tokenizers_backend import TokenizersBackend
from ray_eval.spec.windows import Ints, Mask, Specials

_BACKENDS: dict[str, Callable[[str], Backend]] = {
    "tokenizers": TokenizersBackend,
    "llama.cpp": LlamaCppBackend,
}


@dataclass(frozen=True)
class Tokenizer:
    """A model's tokenizer, in a form that needs neither Transformers nor the model's files."""

    definition: str
    specials: Specials
    adds_before: tuple[int, ...]
    """The special tokens that it adds by default, other than BOS."""
    adds_after: tuple[int, ...]
    fingerprint: str
    chat_template: ChatTemplate | None
    alphabet: str | None = None
    """The only characters that it knows, if it would drop others."""
    library: str = "tokenizers"
    """The library that its definition is for."""

    @property
    def backend(self) -> Backend:
        return _load(self.library, self.definition)

    @functools.cached_property
    def chat_specials(self) -> Specials:
        """A chat's only prefix is a BOS that its template opens with."""
        template = self.chat_template
        bos = dict(template.special_tokens).get("bos_token") if template else None
        if template and bos:
            with contextlib.suppress(Exception):  # A broken template is reported with the chat.
                if template.render([{"role": "user", "content": "a"}]).startswith(bos):
                    return Specials(self.specials.bos, self.specials.bos, self.specials.adds_bos)
        return Specials(None, None, False)

    def encode(
        self,
        texts: list[str],
        *,
        parse_special_tokens: bool,
        on_progress: Callable[[float], None] = lambda _: None,
    ) -> Encoded:
        """Tokenizes, and adds no special token. `on_progress` gets the done part of a long text."""
        backend = self.backend
        parts: list[Encoded] = []
        with backend.kept_ready():
            if not texts:
                return self._encode_whole([], parse_special_tokens)
            for is_long, group in itertools.groupby(texts, lambda t: len(t) > backend.chunk_chars):
                if is_long:
                    for text in group:
                        parts += self._encode_in_chunks(text, parse_special_tokens, on_progress)
                else:
                    parts.append(self._encode_whole(list(group), parse_special_tokens))
        return parts[0] if len(parts) == 1 else Encoded.concatenate(parts)

    def ids_of(self, texts: list[str]) -> Iterator[Narrow]:
        """Yields the ids that `encode` gives with special tokens parsed, several times as fast."""
        return self.backend.ids_of(texts)

    def decode(self, ids: Iterable[int]) -> str:
        return self.backend.decode([int(token) for token in ids])

    def decode_next(self, before: Sequence[int], *tokens: int) -> tuple[str, str]:
        """Returns the text of `before`, and the text that the tokens add to it.

        Decoded alone, they might lose a leading space. Part of a character is given as the
        escapes of its bytes, except where `before` was cut from a text in mid-character.
        """
        shorter = self.decode(before)
        longer = self.decode([*before, *tokens])
        if "\N{REPLACEMENT CHARACTER}" in shorter + longer and self.backend.raw_bytes:
            earlier = self._bytes_of(before).lstrip(CONTINUATION_BYTES)
            return _escaped(earlier), _escaped(self._bytes_of(tokens))
        shared = os.path.commonprefix([shorter, longer])  # noqa: RUF071 (not paths)
        return shared, longer[len(shared) :] or self.decode(tokens)

    def continues(self, ids: Ints) -> Mask:
        """Says which of these tokens begin inside a character."""
        return self.backend.continuing[ids] > 0

    def vocabulary(self) -> dict[int, str | None]:
        """Returns the tokens by id, without a GGUF file's padding.

        Added tokens are None, since the same one is not always written the same way. So is one
        that begins with NUL, which llama.cpp renames.
        """
        added = self.backend.added
        return {
            token_id: None if token_id in added or token == f"[EMPTY_{token_id}]" else token
            for token_id, token in self.backend.tokens.items()
            if token != f"[PAD{token_id}]"
        }

    def added_tokens(self) -> list[str]:
        return list(self.backend.added.values())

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
            alphabet=saved["alphabet"],
            library=saved.get("library", "tokenizers"),
        )

    def _bytes_of(self, ids: Sequence[int]) -> bytes:
        backend = self.backend  # A model's head may be wider than its vocabulary.
        return b"".join(backend.bytes_of(token) for token in ids if token in backend.tokens)

    def _encode_whole(self, texts: list[str], parse_special_tokens: bool) -> Encoded:
        lengths, tokens = self.backend.tokenize(texts, parse_special_tokens)
        return self._measure(texts, lengths, tokens)

    def _encode_in_chunks(
        self, text: str, parse_special_tokens: bool, on_progress: Callable[[float], None]
    ) -> list[Encoded]:
        """Returns parts that concatenate to one text: only the last has a length, that of all."""
        backend = self.backend

        def encode(chunk: str) -> Pass:
            return backend.tokenize([chunk], parse_special_tokens)[1]

        parts = []
        chars_done = 0
        chunks = long_texts.chunks(text, encode, backend.is_greedy, backend.chunk_chars)
        for chunk, tokens in chunks:
            part = self._measure([chunk], np.array([len(tokens.ids)]), tokens)
            parts.append(replace(part, lengths=np.zeros(0, np.int64)))
            chars_done += len(chunk)
            on_progress(chars_done / len(text))
        length = sum(len(part.ids) for part in parts)
        parts[-1] = replace(parts[-1], lengths=np.array([length], np.int64))
        return parts

    def _measure(self, texts: list[str], lengths: Ints, tokens: Pass) -> Encoded:
        """Gives each token its bytes and characters, and counts what the tokenizer lost."""
        backend = self.backend
        raw_sizes = backend.raw_sizes[tokens.ids]
        continuing = backend.continuing[tokens.ids]
        text_starts = bounds_of([len(text) for text in texts])[:-1]
        end_to_end = tokens.offsets + np.repeat(text_starts, lengths)[:, None]
        fidelity = backend.audit(texts, tokens.ids, end_to_end)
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
            alphabet="".join(entry for entry in self.ids if len(entry) == 1),
        )


def _escaped(raw: bytes) -> str:
    """Decodes the bytes, and writes those that are no whole character as escapes."""
    return raw.decode(errors="backslashreplace")


@functools.lru_cache(maxsize=2)
def _load(library: str, definition: str) -> Backend:
    return _BACKENDS[library](definition)
