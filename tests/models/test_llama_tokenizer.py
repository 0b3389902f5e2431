"""llama.cpp's tokenizer, against the tokenizers of Transformers that its files were made from."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from ray_eval import EvaluationError
from ray_eval.corpus import long_texts
from ray_eval.corpus.pretokenized import token_bytes
from ray_eval.models.tokenizers import load_llama_cpp_tokenizer
from tests.support import chat_templates, runs, tiny
from tests.support.gguf_vocabularies import describe_sentencepiece, sentencepiece, write

MARKERS = ["<s>", "</s>", "<unk>", "<|endoftext|>", "<|end|>", "<|user|>"]
BITS = [*" \n\tathe.1é\u0301½語𝄞▁\0", "   ", " the", *MARKERS]
awkward_texts = st.lists(st.lists(st.sampled_from(BITS), min_size=1).map("".join), max_size=4)
SENTENCEPIECE = {"describe": describe_sentencepiece}
KINDS = {
    "gpt2": (
        partial(AutoTokenizer.from_pretrained, "openai-community/gpt2"),
        {"tokenizer_pre": "gpt-2"},
    ),
    "sentencepiece": (sentencepiece, SENTENCEPIECE),
    "phi-3": (partial(sentencepiece, strips=True), SENTENCEPIECE | {"name": "Phi3"}),
}


def loaded(folder, original, **facts):
    return load_llama_cpp_tokenizer(str(write(folder / "vocabulary.gguf", original, **facts)))


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    """Gives a tokenizer on the `tokenizers` library, and the same on llama.cpp."""
    make, facts = KINDS[request.param]
    original = make()
    tokenizer = loaded(tmp_path_factory.mktemp("pair"), original, **facts)
    with tokenizer.backend.kept_ready():
        yield runs.converted(original), tokenizer


def check_alike(pair, texts, parse):
    expected, found = (one.encode(texts, parse_special_tokens=parse) for one in pair)
    for name in "lengths", "ids", "bytes", "chars":
        assert getattr(found, name).tolist() == getattr(expected, name).tolist(), name
    assert found.fidelity == (len("".join(texts).encode()), 0, 0)
    return found


@given(texts=awkward_texts, parse=st.booleans())
def test_tokens_own_the_same_bytes_as_in_transformers(pair, texts, parse):
    found = check_alike(pair, texts, parse)
    if parse:
        assert [n for ids in pair[1].ids_of(texts) for n in ids] == found.ids.tolist()


def test_a_long_text_gets_the_tokens_of_one_pass(pair, monkeypatch):
    text = "".join(np.random.default_rng(0).choice(BITS, 9000))
    expected = pair[0].encode([text], parse_special_tokens=True)
    monkeypatch.setattr(long_texts, "CHUNK_CHARS", 8 * 3000)
    monkeypatch.setattr(long_texts, "OVERLAP_CHARS", 600)
    shares = []
    found = pair[1].encode([text], parse_special_tokens=True, on_progress=shares.append)
    assert len(shares) > 5
    assert found.ids.tolist() == expected.ids.tolist()
    assert found.bytes.tolist() == expected.bytes.tolist()
    assert found.fidelity == expected.fidelity


def test_ids_mean_the_same_as_in_transformers(pair):
    expected, found = pair
    ids = next(expected.ids_of(["the é𝄞\0 hat<|endoftext|>"]))
    assert found.decode(ids) == expected.decode(ids)
    assert found.continues(ids).tolist() == expected.continues(ids).tolist()
    assert found.vocabulary() == expected.vocabulary()
    for name in "by_id", "adds_space":
        assert getattr(token_bytes(found), name) == getattr(token_bytes(expected), name)
    assert token_bytes(found).is_lossy.tolist() == token_bytes(expected).is_lossy.tolist()


def test_bytes_that_the_vocabulary_lacks_are_lost(tmp_path):
    original = tiny.byte_tokenizer("has-bos", merges=[("a", "b")])
    pieces = original.convert_ids_to_tokens(list(range(len(original))))
    pieces[4], pieces[0xF1] = "xx", "yy"  # as SmolLM2 lacks these two
    tokenizer = loaded(tmp_path, original, token_list=pieces)
    texts = ["a\x04\x04c" + "\x04" * 500 + "ab\x04", "\x04", "\U00040000c"]
    encoded = tokenizer.encode(texts, parse_special_tokens=False)
    assert encoded.ids.tolist() == [97, 99, 256, 0x80, 0x80, 0x80, 99]
    assert encoded.bytes.tolist() == [1, 3, 503, 2, 1, 1, 1]
    assert encoded.fidelity == (513, 505, 0)


def test_unknown_text_is_lost_and_collapsed_spaces_too(tmp_path):
    original = sentencepiece(has_bytes=False)
    unigram = {"tokenizer_model": "t5", "add_space_prefix": True, "remove_extra_whitespaces": True}
    tokenizer = loaded(tmp_path, original, **SENTENCEPIECE, **unigram, unk_token_id=0)
    texts = ["the " + "ж" * 200 + " a", "a    the"]
    fidelities = [tokenizer.encode([one], parse_special_tokens=False).fidelity for one in texts]
    assert fidelities == [(406, 400, 0), (8, 3, 0)]


def test_text_in_another_case_is_changed(tmp_path):
    facts = {"tokenizer_model": "bert", "bos_token_id": 1, "sep_token_id": 2, "unk_token_id": 0}
    tokenizer = loaded(tmp_path, sentencepiece(has_bytes=False), **SENTENCEPIECE, **facts)
    encoded = tokenizer.encode(["the THE a"], parse_special_tokens=False)
    assert encoded.fidelity == (9, 0, 3)


@pytest.mark.parametrize(
    ("facts", "adds_bos", "adds_after"),
    [({}, True, ()), ({"add_bos_token": False, "add_eos_token": True}, False, (2,))],
)
def test_special_tokens_are_added_as_llama_cpp_adds_them(tmp_path, facts, adds_bos, adds_after):
    tokenizer = loaded(tmp_path, sentencepiece(), **SENTENCEPIECE, **facts)
    assert vars(tokenizer.specials) == {"bos": 1, "eos": 2, "adds_bos": adds_bos}
    assert (tokenizer.adds_before, tokenizer.adds_after) == ((), adds_after)


def test_a_file_that_names_no_bos_has_none(tmp_path):
    def describe(writer, original):
        writer.add_tokenizer_model("gpt2")
        writer.add_token_list(original.convert_ids_to_tokens(list(range(len(original)))))
        writer.add_token_merges(["a b"])
        writer.add_eos_token_id(257)

    tokenizer = loaded(tmp_path, tiny.byte_tokenizer("eos", [("a", "b")]), describe=describe)
    assert vars(tokenizer.specials) == {"bos": None, "eos": 257, "adds_bos": False}


def test_the_fingerprint_follows_the_vocabulary_alone(tmp_path):
    def fingerprint(**facts):
        return loaded(tmp_path, sentencepiece(), **SENTENCEPIECE, **facts).fingerprint

    usual = fingerprint()
    assert fingerprint(name="Other", file_type=2, chat_template="{{ messages }}") == usual
    assert fingerprint(name="Phi3") != usual  # whose tokens strip whitespace
    assert fingerprint(add_space_prefix=False) != usual


def test_the_templates_are_the_files(tmp_path):
    templates = [
        {"name": "default", "template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"},
        {"name": "tool_use", "template": "{{ tools[0].name }}"},
    ]
    tokenizer = loaded(tmp_path, sentencepiece(), **SENTENCEPIECE, chat_template=templates)
    chat = [chat_templates.user("the")]
    assert tokenizer.chat_template.render(chat) == "<s>the</s>"
    assert tokenizer.chat_template.render(chat, {"tools": [{"name": "saw"}]}) == "saw"
    assert tokenizer.chat_specials.bos == 1


def test_a_vocabulary_that_llama_cpp_refuses(tmp_path):
    before = psutil.Process().children()
    with pytest.raises(
        EvaluationError, match=r"unknown pre-tokenizer type: 'new'.*Convert the file"
    ):
        loaded(tmp_path, tiny.byte_tokenizer("has-bos", [("a", "b")]), tokenizer_pre="new")
    assert psutil.Process().children() == before


def test_plain_text_needs_no_transformers_and_decoding_no_llama_cpp(tmp_path):
    facts = SENTENCEPIECE | {"chat_template": "{{ bos_token }}"}
    file = write(tmp_path / "vocabulary.gguf", sentencepiece(), **facts)
    program = f"""
import json, os, sys
from ray_eval.corpus.pretokenized import token_bytes
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.models.tokenizers import load_llama_cpp_tokenizer

saved = load_llama_cpp_tokenizer({str(file)!r}).to_json()
os.remove({str(file)!r})
tokenizer = Tokenizer.from_json(saved)
ids = tokenizer.encode(["the hat"], parse_special_tokens=False).ids
sys.executable = None  # so no process can start
texts = [tokenizer.decode(ids), token_bytes(tokenizer).join(ids).decode()]
print(json.dumps([texts, sorted({{"transformers", "llama_cpp"}} & sys.modules.keys())]))
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert json.loads(printed.stdout) == [["the hat", " the hat"], []]
