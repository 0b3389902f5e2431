import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_eval.measures.overlap import ngrams

TEXT = st.text("abAß ,\n中文", max_size=60)


def plain_runs(text, length):
    words = re.findall("[中文]|[a-z]+", text.casefold())
    return [tuple(words[at : at + length]) for at in range(len(words) - length + 1)]


@given(
    test=TEXT, train=st.lists(TEXT, max_size=4), length=st.integers(2, 4), block=st.integers(1, 20)
)
def test_hashes_find_what_sets_of_words_find_however_the_text_is_cut(test, train, length, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ngrams, "BLOCK_CHARS", block)
        index = ngrams.Index(np.unique(np.concatenate([*ngrams.ngrams_in(train, length)])))
        is_shared = index.contains(np.concatenate([*ngrams.ngrams_in([test], length)]))
    known = set(plain_runs("".join(train), length))
    expected = [run in known for run in plain_runs(test, length)]
    assert is_shared.tolist() == expected
    words = {at + n for at, is_known in enumerate(expected) if is_known for n in range(length)}
    if expected:
        assert set(np.flatnonzero(ngrams.covered(is_shared, length))) == words
