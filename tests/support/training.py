"""A few steps of training, whose every bit is compared with and without an evaluator."""

import contextlib
import random

import numpy as np
import torch
from torch import nn

from tests.support import reference, tasks, tiny
from tests.support.corpora import letters

TEXTS = [letters(length) for length in (5, 15, 16, 17, 40, 70, 9, 33, 21)]
CORPUS = {"source": TEXTS, "name": "val"}
PROTOCOL = {"name": "sliding", "context": 16}
QUIZ = tasks.quiz(count=13, choices=4, length=18)
CURVE = "val/sliding-16-8"


def expected_nll(model, tokenizer, texts=TEXTS):
    """Of a model of Transformers, by a plain loop."""
    return sum(reference.losses(model.eval(), reference.windows("sliding", texts, tokenizer, 16)))


def expected_answers(model, tokenizer):
    """Returns the quiz's accuracy and the loss of its right answers, by a plain loop."""
    sums = tasks.log_probs(model.eval(), tokenizer, QUIZ, tiny.LIMIT)
    nll = -sum(own[record["answer"]] for own, record in zip(sums, QUIZ, strict=True))
    return tasks.are_right(sums, QUIZ).mean(), nll


def with_dropout(seed=0):
    return tiny.model("llama", seed, attention_dropout=0.2).train()


def train(model, evaluate=None, steps=3, within=contextlib.nullcontext, seed=0):
    """Returns the losses and the last weights. It evaluates with gradients in hand too."""
    evaluate = evaluate or (lambda *_, **__: None)
    for seeded in torch.manual_seed, np.random.seed, random.seed:
        seeded(seed)
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 1e-2)
    losses = []
    for step in range(steps):
        with within():
            evaluate(model, step=2 * step)
        for _ in range(2):
            ids = torch.randint(97, 104, (2, 12)) + np.random.randint(2) + random.randrange(2)
            ids = ids.to(next(model.parameters()).device)
            with within():
                output = model(ids[:, :-1])
                logits = getattr(output, "logits", output)
                loss = nn.functional.cross_entropy(logits.mT.float(), ids[:, 1:])
            loss.backward()
            losses.append(loss.item())
        with within():
            evaluate(model, step=2 * step + 1)
        optimizer.step()
        optimizer.zero_grad()
    state = model.state_dict().values()
    whole = (one.full_tensor() if hasattr(one, "full_tensor") else one for one in state)
    return losses, [one.flatten().tolist() for one in whole]
