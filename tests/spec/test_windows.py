import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_eval.spec.windows import RULES, Specials, Windowing
from tests.support import reference

BOS, EOS = -1, -2
SPECIALS = [
    Specials(BOS, EOS, True),
    Specials(BOS, EOS, False),
    Specials(None, EOS, False),
    Specials(None, None, False),
]


@st.composite
def cases(draw, protocols=reference.PROTOCOLS):
    rule = RULES[draw(st.sampled_from(protocols))]
    context = draw(st.integers(2, 12))
    stride = draw(st.integers(1, context - rule.overlap)) if rule.has_stride else None
    lengths = draw(st.lists(st.integers(1, 40), min_size=1, max_size=4))
    return Windowing(rule.name, context, stride), lengths, draw(st.sampled_from(SPECIALS))


def spelled_out(windowing, lengths, specials, only=None):
    """Windows over a corpus in which each token is its own place."""
    cut = windowing.cut(np.array(lengths), specials, only)
    prefix = [windowing.prefix(specials)]
    columns = zip(cut.start, cut.end, cut.has_prefix.tolist(), cut.targets, strict=True)
    return [(prefix * front + list(range(start, end)), n) for start, end, front, n in columns]


@pytest.mark.parametrize("protocol", reference.PROTOCOLS)
@given(data=st.data())
def test_windows_follow_the_definition(protocol, data):
    windowing, lengths, specials = data.draw(cases([protocol]))
    added = BOS if specials.adds_bos else None
    prefix = {"hf": added, "gptq": added, "llama-cpp": added, "paloma": specials.eos}.get(
        protocol, specials.bos or specials.eos
    )
    expected, start = [], 0
    for length in lengths:
        sequence = [prefix] * (prefix is not None) + list(range(start, start + length))
        expected += reference.cut(protocol, sequence, windowing.context, windowing.stride, added)
        start += length
    assert spelled_out(windowing, lengths, specials) == expected


@given(cases(["sliding", "chunked", "packed", "lm-eval", "paloma"]))
def test_each_token_is_scored_exactly_once(case):
    windowing, lengths, specials = case
    scored = [token for window, n in spelled_out(*case) for token in window[-n:]]
    firsts = set(np.cumsum([0, *lengths])) if windowing.prefix(specials) is None else set()
    assert scored == [token for token in range(sum(lengths)) if token not in firsts]


@given(cases())
def test_a_window_fits_and_has_its_prefix_only_in_front(case):
    for window, scored in spelled_out(*case):
        assert 0 < scored < len(window) <= case[0].size
        assert min(window[1:]) >= 0


@given(cases(["packed"]), st.integers(0, 50))
def test_ranges_of_windows_add_up_to_all_of_them(case, split):
    windowing, (length, *_), specials = case
    halves = (
        spelled_out(windowing, [length], specials, r) for r in (range(split), range(split, 99))
    )
    assert [w for half in halves for w in half] == spelled_out(windowing, [length], specials)


def test_places_beyond_32_bits():
    cut = Windowing("packed", 1025).cut(np.array([2**40]), SPECIALS[0], range(2**29, 2**29 + 1))
    assert (cut.first_target.tolist(), cut.end.tolist()) == ([2**39], [2**39 + 1024])
