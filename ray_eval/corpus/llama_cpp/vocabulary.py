"""All that is known of a GGUF file's vocabulary, in a form that decodes without llama.cpp."""

import base64
import json
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Self

from ray_eval.corpus.backend import PROBE_TEXT
from ray_eval.corpus.llama_cpp.process import Listing, TokenizerProcess

# The bits of llama.cpp's `llama_token_attr`.
UNKNOWN = 1
CONTROL = 8
USER_DEFINED = 16
BYTE = 32
LSTRIP = 128
RSTRIP = 256
SPECIAL = UNKNOWN | CONTROL
ADDED = SPECIAL | USER_DEFINED

SPACE_MARK = "▁"


@dataclass(frozen=True)
class Vocabulary(Listing):
    gguf: bytes
    """A GGUF file that holds nothing else."""
    probe_ids: list[int]
    adds_before: list[int]
    """The special tokens that it adds by default, BOS among them."""
    adds_after: list[int]
    adds_space: bool
    """Whether it puts a space before a text that has none."""
    always_adds_space: bool
    """Whether it puts one before every text, and after every added token."""
    marks_spaces: bool
    """Whether it reads ▁ as a space."""

    @classmethod
    def of(cls, gguf: bytes) -> Self:
        """Asks llama.cpp, and tries texts for the settings that it has no call for."""
        with closing(TokenizerProcess(gguf)) as process:
            listing = process.listing()
            probe, spaced, marked = process.tokenize([PROBE_TEXT, " a", f"a{SPACE_MARK}a"])
            (wrapped,) = process.tokenize([PROBE_TEXT], add_special=True)
        # It gives no piece for a token that is marked as unused.
        pieces = [
            piece or text.replace(SPACE_MARK, " ").encode()
            for piece, text in zip(listing.pieces, listing.texts, strict=True)
        ]

        def spelled(ids: Sequence[int]) -> bytes:
            return b"".join(pieces[token] for token in ids)

        start = next(n for n in range(len(wrapped) + 1) if wrapped[n : n + len(probe)] == probe)
        return cls(
            gguf=gguf,
            **vars(replace(listing, pieces=pieces)),
            probe_ids=list(probe),
            adds_before=list(wrapped[:start]),
            adds_after=list(wrapped[start + len(probe) :]),
            adds_space=spelled(probe).startswith(b" "),
            always_adds_space=spelled(spaced).startswith(b"  "),
            marks_spaces=spelled(marked).endswith(b"a a"),
        )

    def ids_with(self, attribute: int) -> set[int]:
        return {token for token, own in enumerate(self.attributes) if own & attribute}

    def to_json(self) -> str:
        pieces = [piece.decode("latin-1") for piece in self.pieces]
        gguf = base64.b64encode(self.gguf).decode()
        return json.dumps(vars(self) | {"gguf": gguf, "pieces": pieces})

    @classmethod
    def from_json(cls, text: str) -> Self:
        saved = json.loads(text)
        saved["pieces"] = [piece.encode("latin-1") for piece in saved["pieces"]]
        saved["gguf"] = base64.b64decode(saved["gguf"])
        return cls(**saved)
