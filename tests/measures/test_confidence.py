import math

import constriction
import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from transformers import AutoModelForCausalLM, AutoTokenizer

from ray_eval.engines import head
from tests.conftest import REPOSITORY
from tests.support import runs, tiny
from tests.support.confidence import check_confidence
from tests.support.corpora import texts_of

TEXTS = texts_of(REPOSITORY / "jobs/sample.jsonl")


@pytest.mark.parametrize("has_head", [True, False])
def test_confidence_matches_whole_distributions(tmp_path, monkeypatch, has_head):
    monkeypatch.setattr(head, "_CPU_TILE", (7, 50))
    folder = tiny.save(tmp_path / "model", "llama")
    if not has_head:
        monkeypatch.setattr("ray_eval.engines.torch.engine.separate_head", lambda *_: None)
    check_confidence(folder, tmp_path)


@pytest.mark.long
def test_an_arithmetic_coder_writes_the_compressed_size_and_the_best_temperature_is_the_best(
    tmp_path,
):
    name, text = "distilbert/distilgpt2", TEXTS[0] + " " + TEXTS[1]
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )
    tables = runs.evaluate(tmp_path, [text], name, None, context=1024, job={"confidence": True})
    result, rows = tables["result"], []

    @torch.no_grad()
    def each_token(code):
        """Hands over each distribution as a decoder gets it: from the tokens so far alone."""
        token, past = tokenizer.bos_token_id, None
        for place in range(result["tokens"]):
            output = model(torch.tensor([[token]]), past_key_values=past)
            rows.append(logits := output.logits[0, 0].double())
            odds = constriction.stream.model.Categorical(logits.softmax(0).numpy(), perfect=False)
            token, past = code(place, odds), output.past_key_values
            yield token

    ids, encoder = tokenizer(text).input_ids, constriction.stream.queue.RangeEncoder()
    list(each_token(lambda place, odds: encoder.encode(ids[place], odds) or ids[place]))
    encoder.get_compressed().tofile(file := tmp_path / "coded")
    # The coder writes whole words of four bytes, and may need one more to end.
    assert abs(file.stat().st_size - result["compressed_bytes"]) <= 8
    assert file.stat().st_size < len(text) / 5
    decoder = constriction.stream.queue.RangeDecoder(np.fromfile(file, np.uint32))
    assert tokenizer.decode(list(each_token(lambda _, odds: decoder.decode(odds)))) == text

    logits, targets = torch.stack(rows[: len(ids)]), torch.tensor(ids)
    best = minimize_scalar(
        lambda t: torch.nn.functional.cross_entropy(logits / t, targets).item(), bounds=(0.5, 2)
    )
    assert result["best_temperature"] == pytest.approx(best.x, abs=2e-3)
    assert result["best_temperature_ppl"] == pytest.approx(math.exp(best.fun), rel=2e-4)
