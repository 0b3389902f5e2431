"""Calls llama.cpp's tokenizer, in a process of its own since it may abort."""

import ctypes
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from ray_eval.core.child import Child
from ray_eval.core.errors import EvaluationError, summarize

_LONGEST_PIECE = 2**16
_SPARE_IDS = 16


class TokenizerFailure(EvaluationError):
    """llama.cpp could not load a vocabulary, or aborted on a text."""


@dataclass(frozen=True)
class Listing:
    """A vocabulary as llama.cpp has understood it. The lists are indexed by token id."""

    texts: list[str]
    pieces: list[bytes]
    """The bytes that each token stands for."""
    attributes: list[int]
    bos: int
    eos: int
    is_greedy: bool


class TokenizerProcess:
    def __init__(self, gguf: bytes) -> None:
        with _as_failure():
            self._child = Child("llama.cpp's tokenizer", partial(_Vocabulary, gguf))

    def listing(self) -> Listing:
        with _as_failure():
            listing: Listing = self._child.call("listing")
        return listing

    def tokenize(
        self, texts: list[str], *, parse_special: bool = False, add_special: bool = False
    ) -> list[Sequence[int]]:
        raws = [text.encode() for text in texts]
        with _as_failure():
            return list(self._child.call("tokenize", raws, parse_special, add_special))

    def close(self) -> None:
        self._child.close()


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except EvaluationError as error:
        cure = "Convert the file again, install a newer llama-cpp-python, or try --engine torch."
        raise TokenizerFailure(f"{summarize(error).rstrip('.')}. {cure}") from None


class _Vocabulary:
    """Lives in the child."""

    def __init__(self, gguf: bytes) -> None:
        import llama_cpp

        from ray_eval.core.libllama import load_model

        self._api = llama_cpp
        with tempfile.TemporaryFile() as file:  # It has no name, so an abort leaves nothing.
            file.write(gguf)
            file.seek(0)
            model = load_model(f"/dev/fd/{file.fileno()}", vocab_only=True)
        self._vocabulary = llama_cpp.llama_model_get_vocab(model)
        self._kind = llama_cpp.llama_vocab_type(self._vocabulary)
        if self._kind == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
            raise EvaluationError("the file has no vocabulary")

    def listing(self) -> Listing:
        api = self._api
        vocabulary = self._vocabulary
        ids = range(api.llama_vocab_n_tokens(vocabulary))
        buffer = ctypes.create_string_buffer(_LONGEST_PIECE)
        view = memoryview(buffer)
        pieces = []
        for token in ids:
            size = api.llama_token_to_piece(vocabulary, token, buffer, _LONGEST_PIECE, 0, True)
            pieces.append(view[: max(size, 0)].tobytes())
        return Listing(
            texts=[api.llama_vocab_get_text(vocabulary, n).decode(errors="replace") for n in ids],
            pieces=pieces,
            attributes=[api.llama_vocab_get_attr(vocabulary, token) for token in ids],
            bos=api.llama_vocab_bos(vocabulary),
            eos=api.llama_vocab_eos(vocabulary),
            is_greedy=self._kind in (api.LLAMA_VOCAB_TYPE_BPE, api.LLAMA_VOCAB_TYPE_SPM),
        )

    def tokenize(
        self, texts: list[bytes], parse_special: bool, add_special: bool
    ) -> list[Sequence[int]]:
        found: list[Sequence[int]] = []
        for text in texts:
            count = -(len(text) + _SPARE_IDS)
            while count < 0:  # Given too little room, it returns how much it needs, negated.
                room = (ctypes.c_int32 * -count)()
                count = self._api.llama_tokenize(
                    self._vocabulary, text, len(text), room, len(room), add_special, parse_special
                )
            found.append(array("i", ctypes.string_at(room, 4 * count)))
        return found
