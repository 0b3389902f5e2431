"""A corpus of each kind, two tiny models, and what plain Transformers loops make of them."""

import numpy as np
import torch

from tests.support import tasks, tiny, token_files, two_models
from tests.support.corpora import write_jsonl

KINDS = "text", "chat", "ids", "task"
EOS = 256
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}a:{% endif %}"


def model(name):
    """Its losses vary little between documents, so that a small sample is enough."""
    base = tiny.model("llama", num_hidden_layers=1, initializer_range=0.05)
    return base if name == "base" else two_models.nudged(base, 0.005)


def tokenizer():
    made = tiny.byte_tokenizer("eos")
    made.chat_template = TEMPLATE
    return made


def save_models(folder):
    for name in "base", "near":
        model(name).save_pretrained(folder / name)
        tokenizer().save_pretrained(folder / name)
    return {name: {"source": str(folder / name), "name": name} for name in ("base", "near")}


def texts(count, seed):
    draw = np.random.default_rng(seed)
    words = ("".join(draw.choice(list("abcdefgh"), draw.integers(1, 4))) for _ in range(count))
    return [f"{word}{seed}{number}" for number, word in enumerate(words)]


def write_corpora(folder, count, **keys):
    """A larger corpus begins with the documents of a smaller one."""
    chats = [
        {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": text}]}
        for text in texts(count, 1)
    ]
    ids = [token for text in texts(count, 2) for token in (*text.encode(), EOS)]
    sources = {
        "text": {"source": write_jsonl(folder / "text.jsonl", texts(count, 0))},
        "chat": {"source": write_jsonl(folder / "chat.jsonl", chats)},
        "ids": {"source": token_files.bare(folder / "ids.bin", ids), "token_dtype": "uint16"},
        "task": {"source": write_jsonl(folder / "task.jsonl", questions(count))},
    }
    return [
        corpus | {"source": str(corpus["source"]), "name": kind} | keys
        for kind, corpus in sources.items()
    ]


def questions(count):
    return tasks.quiz(count, choices=2, length=5)


def _documents(kind, count):
    """Returns each document's context and the ids of its text."""
    if kind == "task":
        endings = [(q["context"], q["choices"][q["answer"]]) for q in questions(count)]
        return [
            (list(context.encode()), list(f" {ending}".encode())) for context, ending in endings
        ]
    context = list(b"u:q\na:") if kind == "chat" else [EOS]
    return [(context, list(text.encode())) for text in texts(count, KINDS.index(kind))]


@torch.no_grad()
def expected(kind, count):
    """Returns each document's tokens, each model's loss on it, and their summed divergence.

    The divergence, and all that is called `scored`, include a chat's end of turn.
    """
    models, found = [model("base"), model("near")], []
    for context, text in _documents(kind, count):
        scored = [*text, ord("\n")] if kind == "chat" else text
        fed = torch.tensor([context + scored[:-1]])
        p, q = (one(fed).logits[0, -len(scored) :].double().log_softmax(-1) for one in models)
        losses = [
            -one[range(len(ids)), ids].sum().item() for ids in (text, scored) for one in (p, q)
        ]
        found.append([len(text), len(scored), *losses, (p.exp() * (p - q)).sum().item()])
    names = "tokens", "scored", "base", "near", "scored base", "scored near", "kld"
    return dict(zip(names, np.transpose(found), strict=True))
