"""`ray_eval.score`, against a plain Transformers loop and closed forms."""

import math

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import torch
from torch import nn

import ray_eval
from ray_eval import InputError
from tests.support import reference, tiny
from tests.support.corpora import letters
from tests.support.training import train, with_dropout

TOKENIZER = tiny.byte_tokenizer("adds-bos")
TEXTS = ["", "twice", " ", None, "a", letters(3 * tiny.LIMIT), "twice", "né </s>\n", ""]
NOTHING = {"nll": None, "tokens": 0, "bytes": 0, "ppl": None, "bpb": None}


def uniform(size):
    return nn.Embedding.from_pretrained(torch.zeros(size, size))


@pytest.mark.parametrize(
    ("is_named", "keys"),
    [
        (True, {}),
        (False, {}),
        (False, {"context": 8, "stride": 2}),
        (True, {"protocol": "chunked"}),
    ],
)
def test_each_text_gets_a_plain_loops_losses(is_named, keys, llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny.model("llama")
    given = (llama, TEXTS) if is_named else (model, TEXTS, TOKENIZER)
    rows = ray_eval.score(*given, keep_tokens=True, **keys).to_dicts()
    assert not list(tmp_path.iterdir())
    cut = keys.get("context", tiny.LIMIT), keys.get("stride")
    for text, row in zip(TEXTS, rows, strict=True):
        if not text:
            assert row == NOTHING | {"token_id": [], "token_text": [], "token_nll": []}
            continue
        windows = reference.windows(keys.get("protocol", "sliding"), [text], TOKENIZER, *cut)
        losses = reference.losses(model, windows)
        nll, size = sum(losses), len(text.encode())
        assert row["token_id"] == list(text.encode())
        assert row["token_nll"] == pytest.approx(losses, abs=1e-4)
        expected = [nll, size, size, math.exp(nll / size), nll / size / math.log(2)]
        assert [row[name] for name in NOTHING] == pytest.approx(expected, rel=1e-4)
    assert rows[-2]["token_text"] == ["n", r"\xc3", r"\xa9", *" </s>\n"]


@pytest.mark.parametrize(
    "texts",
    [
        iter(["abc", None, "a", "ab"]),
        pl.Series(["abc", None, "a", "ab"]),
        pa.array(["abc", None, "a", "ab"]),
        np.array(["abc", "", "a", "ab"]),
        ("abc", math.nan, "a", "ab"),
    ],
)
def test_without_a_prefix_the_first_token_is_not_scored(texts):
    rows = ray_eval.score(uniform(4), texts, list("abcd"))
    assert rows["tokens"].to_list() == [2, 0, 0, 1]
    assert rows["bpb"].to_list() == pytest.approx([2, None, None, 2])


@pytest.mark.parametrize("texts", [[], ["", None], ["a"]])
def test_texts_with_nothing_to_score_still_get_their_rows(texts):
    rows = ray_eval.score(uniform(4), texts, list("abcd"))
    assert rows.to_dicts() == [NOTHING] * len(texts)
    assert rows.schema == ray_eval.score(uniform(4), ["ab"], list("abcd")).schema


def test_a_tokenizer_that_loses_text_gives_no_bits_per_byte(capsys):
    tokenizer = tiny.byte_tokenizer("eos")
    tokenizer.backend_tokenizer.normalizer = None
    tokenizer.backend_tokenizer.model = type(tokenizer.backend_tokenizer.model)(
        {"a": 0, "b": 1}, []
    )
    rows = ray_eval.score(uniform(257), ["abxxxxab"], tokenizer)
    assert rows.select("ppl", "bpb").row(0) == pytest.approx((257, None))
    assert "drops or does not know 4 bytes" in capsys.readouterr().err


def test_a_loaded_module_brings_its_tokenizer_and_a_name_takes_another(llama, gpt2):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(llama)

    def expected(tokenizer):
        return sum(reference.losses(model, reference.windows("sliding", ["abc"], tokenizer, 8)))

    assert ray_eval.score(model, ["abc"])["nll"][0] == pytest.approx(expected(TOKENIZER))
    other = tiny.byte_tokenizer("eos")
    for given in other, gpt2:
        assert ray_eval.score(llama, ["abc"], given)["nll"][0] == pytest.approx(expected(other))


def test_training_goes_on_as_if_nothing_had_been_scored():
    def evaluate(model, step):
        ray_eval.score(model, ["abc"], TOKENIZER)

    assert train(with_dropout(), evaluate, steps=1) == train(with_dropout(), steps=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": "abc"}, "one string"),
        ({"texts": pl.DataFrame({"text": ["ab"]})}, "one of its columns"),
        ({"texts": {"text": "ab"}}, "list of strings"),
        ({"texts": ["ab", [1, 2]]}, r"texts\[1\] has the type list"),
        ({"texts": ["ab", "\ud800"]}, r"texts\[1\] holds half"),
        ({"tokenizer": None}, "Give `tokenizer`"),
        ({"model": ["ab"]}, "The model is a list"),
        ({"model": tiny.model("llama").model}, "AutoModelForCausalLM"),
        ({"model": "runs/step-*"}, "one model"),
        ({"protocol": "hf"}, "would concatenate"),
        ({"context": [8, 16]}, "one context"),
    ],
)
def test_a_mistake_gets_its_cure(arguments, message):
    usual = {"model": uniform(4), "texts": ["ab"], "tokenizer": list("abcd")}
    with pytest.raises(InputError, match=message):
        ray_eval.score(**usual | arguments)


def test_dir_shows_the_public_names_and_no_others():
    names = set(dir(ray_eval))
    assert {"score", "run", "gate", "open", "compare", "Evaluator", "Job", "InputError"} <= names
    assert not names & {"import_module", "TYPE_CHECKING", "VERSION", "core"}
