"""What a document is known by, wherever it stands and in whichever corpus."""

import hashlib
import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ray_eval.corpus.documents import Document
from ray_eval.corpus.encoded import Encoded
from ray_eval.spec.windows import Specials

_CHARS_AT_ONCE = 2**21  # so that a long text is never copied whole


def hashes_of(
    documents: Sequence[Document], encoded: Encoded, specials: Specials
) -> dict[str, pa.Array]:
    """`text_hash` is the same under every tokenizer. `tokens_hash` covers all that a model sees."""
    of_texts, of_tokens = [], []
    framing = repr(list(vars(specials).values())).encode()
    bounds = itertools.pairwise(np.cumsum([0, *encoded.lengths]).tolist())
    for document, (start, end) in zip(documents, bounds, strict=True):
        hashed = hashlib.blake2b(digest_size=8)
        for text in document.held:
            hashed.update(len(text).to_bytes(8))
            for at in range(0, len(text), _CHARS_AT_ONCE):
                hashed.update(text[at : at + _CHARS_AT_ONCE].encode())
        of_texts.append(hashed.digest())
        hashed.update(framing)
        hashed.update(encoded.ids[start:end].data)
        if encoded.scored is not None:
            hashed.update(encoded.scored[start:end].data)
        if document.question:  # its other choices are scored too
            hashed.update(ascii(document.question[:-1]).encode())
        of_tokens.append(hashed.digest())
    both = {"text_hash": of_texts, "tokens_hash": of_tokens}
    return {name: pa.array(np.frombuffer(b"".join(all_), "<u8")) for name, all_ in both.items()}
