import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, ByT5Tokenizer

from ray_eval import EvaluationError
from ray_eval.models.tokenizers import load_tokenizer
from tests.support import runs, tiny

GPT2 = "openai-community/gpt2"
# Byte-level; the same after NFC; unigram after NFKC; WordPiece in lower case.
ON_THE_HUB = [GPT2, "EleutherAI/pythia-70m", "google-t5/t5-small", "google-bert/bert-base-uncased"]
awkward_texts = st.lists(st.text(" \n\tathe.1é\u0301ß½ﬁ語𝄞😀\u2028\0", min_size=1), max_size=4)


@pytest.fixture(scope="module", params=[*ON_THE_HUB, "byte fallback"])
def pair(request):
    """Gives a tokenizer of Transformers, and its conversion."""
    if request.param == "byte fallback":
        return (original := tiny.byte_fallback_tokenizer()), runs.converted(original)
    return AutoTokenizer.from_pretrained(request.param), load_tokenizer(request.param, None, False)


@pytest.fixture(scope="module")
def gpt2_pair():
    return AutoTokenizer.from_pretrained(GPT2), load_tokenizer(GPT2, None, False)


def check_against_the_source(pair, texts):
    original, converted = pair
    encoded = converted.encode(texts, parse_special_tokens=True)
    assert (encoded.bytes >= 0).all()
    for text, end, length in zip(texts, np.cumsum(encoded.lengths), encoded.lengths, strict=True):
        own = slice(end - length, end)
        assert encoded.ids[own].tolist() == original(text, add_special_tokens=False).input_ids
        if length:
            assert encoded.bytes[own].sum() == len(text.encode())
            assert encoded.chars[own].sum() == len(text)


@given(texts=awkward_texts)
def test_tokens_own_all_the_bytes(pair, texts):
    check_against_the_source(pair, texts)


def test_tokens_own_all_the_bytes_of_thirteen_scripts(pair, reference_corpora):
    with (reference_corpora / "udhr-13-scripts.jsonl").open(encoding="utf-8") as lines:
        check_against_the_source(pair, [json.loads(line)["text"] for line in lines])


@given(texts=awkward_texts)
def test_a_byte_level_token_owns_its_own_bytes(gpt2_pair, texts):
    original, converted = gpt2_pair
    encoded = converted.encode(texts, parse_special_tokens=True)
    pieces = original.convert_ids_to_tokens(encoded.ids.tolist())
    assert encoded.bytes.tolist() == [len(token) for token in pieces]


def test_a_fallback_byte_owns_itself_and_a_character_counts_with_its_last():
    encoded = runs.converted(tiny.byte_fallback_tokenizer()).encode(
        ["𝄞 cat"], parse_special_tokens=True
    )
    assert encoded.bytes.tolist() == [0, 1, 1, 1, 1, 4]  # the added space, four bytes, " cat"
    assert encoded.chars.tolist() == [0, 0, 0, 0, 1, 4]


def test_any_other_token_runs_from_the_end_of_the_one_before():
    converted = load_tokenizer("google-bert/bert-base-uncased", None, False)
    assert converted.encode([" Café  is ok "], parse_special_tokens=True).bytes.tolist() == [
        6,
        4,
        4,
    ]


def test_text_that_spells_a_special_token(gpt2_pair):
    _, converted = gpt2_pair
    parsed = converted.encode(["<|endoftext|>"], parse_special_tokens=True)
    assert (parsed.ids.tolist(), parsed.bytes.tolist()) == ([50256], [13])
    assert 50256 not in converted.encode(["<|endoftext|>"], parse_special_tokens=False).ids


def test_default_special_tokens_are_those_of_transformers(pair):
    original, converted = pair
    encoded = converted.encode(["the cat"], parse_special_tokens=True)
    bos = [converted.specials.bos] * converted.specials.adds_bos
    ids = [*bos, *converted.adds_before, *encoded.ids, *converted.adds_after]
    assert ids == original("the cat").input_ids


def test_a_saved_truncation_cuts_nothing(tmp_path):
    tiny.byte_tokenizer("eos").save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    saved["truncation"] = {
        "max_length": 4,
        "stride": 0,
        "strategy": "LongestFirst",
        "direction": "Right",
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    converted = load_tokenizer(str(tmp_path), None, False)
    assert converted.encode(["a" * 9], parse_special_tokens=True).lengths.tolist() == [9]


def test_a_tokenizer_without_offsets_is_refused():
    with pytest.raises(EvaluationError, match="which bytes a token stands for"):
        runs.converted(ByT5Tokenizer())
