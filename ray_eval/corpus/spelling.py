"""The bytes that each token id stands for, for a corpus that comes without its text."""

import functools
import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import tokenizers

from ray_eval.corpus.encoded import Encoded, narrowed
from ray_eval.corpus.fidelity import Fidelity
from ray_eval.corpus.tokenizer import Tokenizer, raw_bytes
from ray_eval.spec.windows import Ints, Mask

_IDS_AT_ONCE = 2**20
_SAMPLE = "a cat sat"


@dataclass(frozen=True, eq=False)
class Spelling:
    """Its lists and arrays go by token id."""

    spelled: list[bytes]
    """Empty for a special token, which stands for no text."""
    sizes: Ints
    is_known: Mask
    is_vague: Mask
    """Where the text that gave the token cannot be told from it."""
    adds_space: bool
    """Whether the tokenizer puts a space before a text."""

    def spell(self, ids: Ints, scored: Mask | None) -> tuple[str, Encoded]:
        """The text of one document's scored ids, and each id's share of it."""
        sizes, counted = self.sizes[ids], ids if scored is None else ids[scored]
        raw = b"".join(
            b"".join(map(self.spelled.__getitem__, counted[at : at + _IDS_AT_ONCE].tolist()))
            for at in range(0, len(counted), _IDS_AT_ONCE)
        )
        if self.adds_space and raw and self.spelled[ids[first := (sizes > 0).argmax()]][:1] == b" ":
            sizes[first] -= 1
            raw = raw[1:] if scored is None or scored[first] else raw
        if scored is not None:
            sizes *= scored
        # A character counts with its last byte.
        continued = np.flatnonzero(np.frombuffer(raw, np.uint8)[1:] & 0xC0 == 0x80)
        owners = np.cumsum(sizes).searchsorted(continued, "right")
        chars = sizes - np.bincount(owners, minlength=len(ids))
        fidelity = Fidelity(len(raw), int(sizes[self.is_vague[ids]].sum()))
        shares = ids.astype(np.int32), narrowed(sizes), narrowed(chars)
        return raw.decode(errors="replace"), Encoded(
            np.array([len(ids)]), *shares, scored, fidelity
        )


@functools.lru_cache(maxsize=2)
def spelling_of(tokenizer: Tokenizer) -> Spelling:
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    definition, added = json.loads(tokenizer.definition), backend.get_added_tokens_decoder()
    model, vocabulary = definition["model"], backend.get_vocab()
    unknown = vocabulary.get(model.get("unk_token"), model.get("unk_id"))
    separators = {tokenizer.specials.bos, tokenizer.specials.eos}
    specials = separators | {n for n, token in added.items() if token.special and n != unknown}

    spelled, space = [b""] * (max(vocabulary.values()) + 1), _mark_of_space(definition)
    raws = raw_bytes(backend, definition)
    for token, n in vocabulary.items():
        if n not in specials:
            spelled[n] = raws.get(n) or token.replace(space, " ").encode()
    is_known, is_vague = np.zeros((2, len(spelled)), bool)
    is_known[list(vocabulary.values())] = True
    if unknown is not None:
        is_vague[unknown] = True

    sample = b"".join(spelled[n] for n in backend.encode(_SAMPLE, add_special_tokens=False).ids)
    # As under WordPiece, whose ids do not say where the text had spaces.
    if not tokenizer.alphabet and sample.removeprefix(b" ") != _SAMPLE.encode():
        is_vague[:] = True
    sizes = np.array(list(map(len, spelled)))
    return Spelling(spelled, sizes, is_known, is_vague, sample.startswith(b" a"))


def _mark_of_space(definition: dict[str, Any]) -> str:
    steps = json.dumps([definition["normalizer"], definition["pre_tokenizer"]], ensure_ascii=False)
    found = re.search(r'(?:"replacement": |\{"String": " "\}, "content": )"(.)"', steps)
    return found[1] if found else " "
