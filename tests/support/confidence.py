"""Compares an engine's confidence with whole distributions from a plain Transformers loop."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import reference, runs, tiny
from tests.support.corpora import letters

TEMPERATURES = (0.1, 0.7, 1.0, 2.0, 20.0)


def check_confidence(folder, work, **keys):
    """The keys are the model's."""
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", attn_implementation="eager"
    )
    tokenizer, texts = AutoTokenizer.from_pretrained(folder), [letters(300), letters(7), "x"]
    windows = reference.windows("sliding", texts, tokenizer, tiny.LIMIT)
    with torch.no_grad():
        logits = torch.cat(
            [model(torch.tensor([w[:-1]])).logits[0, -n:] for w, n in windows]
        ).double()
    targets = torch.tensor([token for window, n in windows for token in window[-n:]])

    def evaluate(**job):
        given = {"source": folder, **keys}
        return runs.evaluate(work, texts, given, None, context=tiny.LIMIT, job=job)

    tables = evaluate(temperatures=TEMPERATURES)
    result, rows = tables["result"], tables["temperatures"].to_dicts()
    assert {row["temperature"] for row in rows} >= set(TEMPERATURES)
    for row in rows:
        temperature = row["temperature"]
        odds = torch.distributions.Categorical(logits=logits / temperature)
        assert row["nll"] == pytest.approx(-odds.log_prob(targets).sum().item(), rel=1e-4)
        assert row["entropy_ppl"] == pytest.approx(odds.entropy().mean().exp().item(), rel=1e-4)
    odds = torch.distributions.Categorical(logits=logits)
    losses = -odds.log_prob(targets).numpy()
    assert result["entropy_ppl"] == pytest.approx(odds.entropy().mean().exp().item(), rel=1e-4)
    assert result["top1_accuracy"] == pytest.approx((logits.argmax(1) == targets).double().mean())
    assert result["nll_std"] == pytest.approx(losses.std(ddof=1), rel=1e-4)
    quantiles = np.quantile(losses, [0.5, 0.9, 0.99, 1], method="inverted_cdf")
    assert [result[f"nll_{n}"] for n in ("median", "p90", "p99", "max")] == pytest.approx(
        quantiles, rel=0.006
    )

    costliest = tables["costliest_tokens"].to_dicts()
    assert [row["nll"] for row in costliest] == pytest.approx(sorted(losses)[::-1][:50], abs=1e-3)
    for row in costliest:
        text, at = texts[row["document"]], row["position"]
        assert (row["text_before"], row["token"]) == (text[max(at - 24, 0) : at], text[at])
    assert evaluate()["result"]["nll"] == result["nll"]
