"""Runs a tokenizer on the `tokenizers` library, as Transformers does."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tokenizers

from ray_eval.corpus.backend import PROBE_TEXT, Backend
from ray_eval.corpus.encoded import Narrow
from ray_eval.corpus.fidelity import Auditor, Fidelity
from ray_eval.corpus.long_texts import Pass
from ray_eval.spec.windows import Ints

_TEXTS_AT_ONCE = 512
# A byte-level vocabulary writes a printable byte as itself, and the others from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = {chr(byte): byte for byte in range(256)} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)
}


class TokenizersBackend(Backend):
    def __init__(self, definition: str) -> None:
        self._library = tokenizers.Tokenizer.from_str(definition)
        parsed = json.loads(definition)
        steps = json.dumps([parsed["normalizer"], parsed["pre_tokenizer"]], ensure_ascii=False)
        is_byte_level = '"type": "ByteLevel"' in steps
        self._space_mark = _space_mark(steps)
        self._auditor = Auditor.of(self._library, parsed, is_byte_level)

        added = self._library.get_added_tokens_decoder()
        self.tokens = {token_id: token for token, token_id in self._library.get_vocab().items()}
        self.added = {token_id: token.content for token_id, token in added.items()}
        self.special_ids = {token_id for token_id, token in added.items() if token.special}
        self.unknown_id = self._auditor.unknown_id
        self.raw_bytes = self._find_raw_bytes(parsed["model"], is_byte_level)
        self.is_greedy = isinstance(self._library.model, tokenizers.models.BPE)

    def tokenize(self, texts: list[str], parse_special_tokens: bool) -> tuple[Ints, Pass]:
        self._library.encode_special_tokens = not parse_special_tokens
        encodings = self._library.encode_batch(texts, add_special_tokens=False)
        lengths = np.array([len(encoding) for encoding in encodings], np.int64)
        flatten = itertools.chain.from_iterable
        ids = np.fromiter(flatten(encoding.ids for encoding in encodings), np.int64)
        offsets = np.fromiter(flatten(flatten(one.offsets for one in encodings)), np.int64)
        return lengths, Pass(ids, offsets.reshape(-1, 2))

    def ids_of(self, texts: list[str]) -> Iterator[Narrow]:
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            self._library.encode_special_tokens = False
            batch = texts[start : start + _TEXTS_AT_ONCE]
            for encoding in self._library.encode_batch_fast(batch, add_special_tokens=False):
                yield np.array(encoding.ids, np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._library.decode(ids, skip_special_tokens=False))

    def audit(self, texts: list[str], ids: Ints, offsets: Ints) -> Fidelity:
        return self._auditor.audit(texts, ids, offsets, self.raw_sizes[ids])

    def bytes_of(self, token_id: int) -> bytes:
        raw = self.raw_bytes.get(token_id)
        return raw or self.tokens[token_id].replace(self._space_mark, " ").encode()

    def probe_ids(self) -> list[int]:
        return list(self._library.encode(PROBE_TEXT, add_special_tokens=False).ids)

    def _find_raw_bytes(self, model: dict[str, Any], is_byte_level: bool) -> dict[int, bytes]:
        found = {}
        for token_id, token in self.tokens.items():
            if is_byte_level and token_id not in self.added:
                found[token_id] = bytes(_BYTE_OF_LETTER.get(letter, 0) for letter in token)
            elif model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", token):
                found[token_id] = bytes.fromhex(token[3:5])
        return found


def _space_mark(steps: str) -> str:
    """Returns the character that the vocabulary writes for a space, such as ▁."""
    match = re.search(r'(?:"replacement": |\{"String": " "\}, "content": )"(.)"', steps)
    return match[1] if match else " "
