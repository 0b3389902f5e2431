"""Small tasks, and their choices' log-probs from a plain Transformers loop."""

import numpy as np
import torch


def quiz(count=12, choices=3, seed=0, length=9):
    """Of the choices, two begin alike."""
    rng = np.random.default_rng(seed)

    def word(size):
        return "".join(rng.choice(list("abcdefghijklm"), size))

    return [
        {
            "id": f"q{number}",
            "context": word(length + number % 4) + ":",
            "choices": [
                (stem := word(2)) + "a",
                stem + "bc",
                *(word(n) for n in range(1, choices - 1)),
            ],
            "answer": number % choices,
        }
        for number in range(count)
    ]


@torch.no_grad()
def log_prob(model, tokenizer, prompt, ending, context):
    """And whether greedy decoding gives the ending."""
    kept = prompt.rstrip()
    before = tokenizer(kept)["input_ids"]
    own = tokenizer(f"{prompt} {ending}")["input_ids"][len(before) :]
    ids = torch.tensor(((before or [tokenizer.eos_token_id]) + own)[-context - 1 :])
    rows = model(ids[None, :-1]).logits[0, -len(own) :].double().log_softmax(-1)
    return rows[range(len(own)), own].sum().item(), rows.argmax(1).tolist() == own


def log_probs(model, tokenizer, records, context, before=""):
    return [
        np.array(
            [log_prob(model, tokenizer, before + r["context"], c, context)[0] for c in r["choices"]]
        )
        for r in records
    ]


def are_right(sums, records):
    return np.array([own.argmax() == one["answer"] for own, one in zip(sums, records, strict=True)])
