"""A plain loop over two Transformers models, with whole distributions in float64."""

import math

import numpy as np
import polars as pl
import pytest
import torch

from tests.support import reference, tiny


def nudged(model, by=0.02, seed=1):
    torch.manual_seed(seed)
    for weight in model.parameters():
        weight.data += by * torch.randn_like(weight)
    return model


@torch.no_grad()
def token_rows(p_model, q_model, texts, tokenizer, protocol="sliding", context=tiny.LIMIT):
    """Padding of a vocabulary counts in that model's own losses alone."""
    frames = []
    for document, text in enumerate(texts):
        for window, scored in reference.windows(protocol, [text], tokenizer, context):
            ids = torch.tensor(window)
            both = [m(ids[None, :-1]).logits[0, -scored:].double() for m in (p_model, q_model)]
            theirs, ours = (-one.log_softmax(-1)[range(scored), ids[-scored:]] for one in both)
            shared = min(one.shape[1] for one in both)
            p, q = (one[:, :shared].log_softmax(-1) for one in both)
            columns = {
                "token_id": ids[-scored:],
                "context": torch.arange(len(ids) - scored, len(ids)),
                "reference_nll": theirs,
                "nll": ours,
                "kld": (p.exp() * (p - q)).sum(1),
                "agrees": p.argmax(1) == q.argmax(1),
                "is_sure": p.exp().amax(1) >= 0.9,
                "dp": (-ours).exp() - (-theirs).exp(),
            }
            frame = pl.DataFrame({name: values.numpy() for name, values in columns.items()})
            frames.append(frame.with_columns(document=document))
    return pl.concat(frames)


def check_means(row, tokens):
    expected = {
        "tokens": len(tokens),
        "ppl_ratio": math.exp((tokens["nll"] - tokens["reference_nll"]).mean()),
        "kld": tokens["kld"].mean(),
        "top1_agreement": tokens["agrees"].mean(),
        "rms_dp": np.sqrt((tokens["dp"] ** 2).mean()),
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert row["ppl_ratio"] == pytest.approx(expected["ppl_ratio"], rel=1e-4)
