"""A text that is tokenized in chunks gives what one pass gives."""

import random
import re

import numpy as np
import pytest

from ray_eval.core import progress
from ray_eval.corpus import long_texts, tokenizing, tokens
from ray_eval.models.tokenizers import load_tokenizer
from ray_eval.steps import prepare
from tests.conftest import REPOSITORY
from tests.support import flawed, runs, tiny
from tests.support.corpora import texts_of
from tests.support.engines import uniform
from tests.support.processes import wait_until

PROSE = " ".join(texts_of(REPOSITORY / "jobs/sample.jsonl"))
AWKWARD = [" ", "  ", "\n", "the", "cat", "é", "e\u0301", "語", "𝄞", "1234", "...", "</s>", "ﬁ"]
TEXTS = {
    "prose": PROSE * 2,
    "no spaces": "".join(PROSE.split()) * 2,
    "awkward": "".join(random.Random(0).choices(AWKWARD, k=12_000)),
    "runs": "".join(unit * 5003 + PROSE[:900] for unit in ("a", " ", "1", "語", "ab", "=")),
}
NAMED = ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"]
NAMED += ["google-t5/t5-small", "google-bert/bert-base-uncased"]


@pytest.fixture(scope="module", params=[*NAMED, tiny.byte_fallback_tokenizer, flawed.with_unknown])
def tokenizer(request):
    if isinstance(request.param, str):
        return load_tokenizer(request.param, None, False)
    return runs.converted(request.param())


@pytest.fixture
def shorten(monkeypatch):
    def shorten():
        monkeypatch.setattr(long_texts, "CHUNK_CHARS", 3000)
        monkeypatch.setattr(long_texts, "OVERLAP_CHARS", 900)

    return shorten


@pytest.mark.parametrize("name", TEXTS)
def test_the_same_tokens_bytes_and_losses(tokenizer, shorten, name):
    texts, shares = ["before", TEXTS[name], "after"], []
    whole = tokenizer.encode(texts, parse_special_tokens=True)
    shorten()
    found = tokenizer.encode(texts, parse_special_tokens=True, on_progress=shares.append)
    for column in "lengths", "ids", "bytes", "chars":
        assert np.array_equal(getattr(found, column), getattr(whole, column)), column
    assert found.fidelity.lost == pytest.approx(whole.fidelity.lost, abs=len(shares))
    assert shares[-1] == 1
    assert len(shares) > 5 or name != "prose"


def test_words_are_counted_across_chunks(monkeypatch):
    monkeypatch.setattr(tokens, "PART_CHARS", 7)
    assert tokenizing._count_words(TEXTS["awkward"]) == len(re.split(r"\s+", TEXTS["awkward"]))


def test_the_user_hears_how_far_a_long_document_is(tmp_path, shorten, monkeypatch, capsys):
    def note_and_wait(*arguments):
        note(*arguments)
        if not heard:
            heard.append(wait_until(lambda: "% of a long document" in capsys.readouterr().err, 60))

    note, heard = prepare.note_progress, []
    shorten()
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    monkeypatch.setattr(prepare, "note_progress", note_and_wait)
    tables = runs.evaluate(tmp_path, [PROSE], tiny.byte_tokenizer("eos"), uniform(), context=512)
    assert (heard, tables["result"]["bytes"]) == ([True], len(PROSE.encode()))


@pytest.mark.parametrize("protocol", ["sliding", "packed"])
def test_parts_whose_counts_need_different_widths_add_up(tmp_path, monkeypatch, protocol):
    """A run that the tokenizer does not know is one token, of as many bytes as it has."""
    monkeypatch.setattr(tokens, "PART_CHARS", 40)
    texts = ["a short one" * 4, "a" + "語" * 50, "b" * 127, "c" + "語" * 20_000, "the last one"]
    tokenizer = flawed.with_unknown()
    tables = runs.evaluate(tmp_path, texts, tokenizer, uniform(), name=protocol, context=256)
    assert tables["result"]["bytes"] == len("".join(texts).encode())
    assert tables["documents"]["chars"].to_list() == [len(text) for text in texts]
