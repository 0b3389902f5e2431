"""Runs a tokenizer on llama.cpp, which only tokenizing needs. Decoding works without it."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from ray_eval.corpus import long_texts
from ray_eval.corpus.backend import Backend
from ray_eval.corpus.encoded import Narrow
from ray_eval.corpus.fidelity import Auditor, Fidelity, byte_counts
from ray_eval.corpus.llama_cpp.alignment import Aligner
from ray_eval.corpus.llama_cpp.process import TokenizerProcess
from ray_eval.corpus.llama_cpp.vocabulary import ADDED, BYTE, SPECIAL, UNKNOWN, Vocabulary
from ray_eval.corpus.long_texts import Pass
from ray_eval.spec.windows import Ints


class LlamaCppBackend(Backend):
    def __init__(self, definition: str) -> None:
        vocabulary = Vocabulary.from_json(definition)
        self._vocabulary = vocabulary
        self._of_thread = threading.local()
        self.tokens = dict(enumerate(vocabulary.texts))
        self.added = {token: self.tokens[token] for token in vocabulary.ids_with(ADDED)}
        self.special_ids = vocabulary.ids_with(SPECIAL)
        self.unknown_id = min(vocabulary.ids_with(UNKNOWN), default=None)
        self.is_greedy = vocabulary.is_greedy

        raw_ids = vocabulary.ids_with(BYTE)
        self._is_byte_level = not raw_ids and b"\x80" in vocabulary.pieces
        if self._is_byte_level:
            raw_ids = self.tokens.keys() - self.added.keys()
        self.raw_bytes = {token: vocabulary.pieces[token] for token in raw_ids}

    @property
    def chunk_chars(self) -> int:
        """llama.cpp's time grows with the square of the number of added tokens in a text."""
        return long_texts.CHUNK_CHARS // 8

    @contextmanager
    def kept_ready(self) -> Iterator[TokenizerProcess]:
        running = getattr(self._of_thread, "process", None)
        if running:
            yield running
            return
        process = TokenizerProcess(self._vocabulary.gguf)
        self._of_thread.process = process
        try:
            yield process
        finally:
            self._of_thread.process = None
            process.close()

    def tokenize(self, texts: list[str], parse_special_tokens: bool) -> tuple[Ints, Pass]:
        by_text = self._ids(texts, parse_special_tokens)
        lengths = np.array([len(ids) for ids in by_text], np.int64)
        ids = np.fromiter(itertools.chain.from_iterable(by_text), np.int64)
        return lengths, Pass(ids, self._aligner.offsets(texts, by_text, parse_special_tokens))

    def ids_of(self, texts: list[str]) -> Iterator[Narrow]:
        return (np.array(ids, np.int32) for ids in self._ids(texts, parse_special_tokens=True))

    def decode(self, ids: Sequence[int]) -> str:
        pieces = self._vocabulary.pieces
        raw = b"".join(pieces[token] for token in ids if token < len(pieces))  # a head may be wider
        text = raw.decode(errors="replace")
        return text.removeprefix(" ") if self._vocabulary.adds_space else text

    def audit(self, texts: list[str], ids: Ints, offsets: Ints) -> Fidelity:
        """Counts as changed the bytes that are neither lost nor in any token."""
        auditor = Auditor(None, None, None, self._is_byte_level, marks_words=False)
        fidelity = auditor.audit(texts, ids, offsets, self.raw_sizes[ids])

        aligner = self._aligner
        whole = "".join(texts)
        is_added = np.isin(ids, list(self.added))
        kept = [aligner.pieces[token] for token in ids[~is_added].tolist()]
        kept += [aligner.as_read(whole[start:end]) for start, end in offsets[is_added].tolist()]
        missing = byte_counts(aligner.as_read(whole)) - byte_counts(b"".join(kept))
        return fidelity._replace(changed=max(int(missing[missing > 0].sum()) - fidelity.lost, 0))

    def bytes_of(self, token_id: int) -> bytes:
        return self._vocabulary.pieces[token_id]

    def probe_ids(self) -> list[int]:
        return self._vocabulary.probe_ids

    @cached_property
    def _aligner(self) -> Aligner:
        return Aligner(self._vocabulary)

    def _ids(self, texts: list[str], parse_special_tokens: bool) -> list[Sequence[int]]:
        with self.kept_ready() as process:
            return process.tokenize(texts, parse_special=parse_special_tokens)
