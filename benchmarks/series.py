"""Fine-tunes a small model, and scores its checkpoints whole, for benchmarks/sampling.py."""

import copy
import json
import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ray_eval

MODEL = "EleutherAI/pythia-14m"
DOCUMENTS = 5000
STEPS, SAVED = 400, (100, 200, 300, 400)
BATCH, LENGTH, RATE = 8, 128, 2e-5
BITS = (8, 5)


def texts_in(corpora):
    """Held-out records of two domains, and other text of both to train on."""

    def read(name):
        return list(map(json.loads, (corpora / name).read_text().splitlines()))

    wiki = [row["text"] for row in read("wikitext2-test-rows.jsonl") if row["text"].strip()]
    books = [f"{r['context']} {r['continuation']}" for r in read("tasks/lambada_openai.jsonl")]
    split = DOCUMENTS - len(wiki)
    held_out = [{"text": text, "kind": "wiki"} for text in wiki]
    held_out += [{"text": text, "kind": "books"} for text in books[:split]]
    articles = [row["text"] for row in read("wikitext2-valid-articles.jsonl")]
    return held_out, articles + books[split:]


def fine_tune(folder, texts):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    ids = [one for text in tokenizer(texts).input_ids for one in (tokenizer.eos_token_id, *text)]
    starts = random.Random(0).sample(range(0, len(ids) - LENGTH, LENGTH), STEPS * BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)

    def save(one, name):
        one.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)

    for step in range(1, STEPS + 1):
        batch = torch.tensor([ids[at : at + LENGTH] for at in starts[step - 1 :: STEPS]])
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step in SAVED:
            save(model, f"step-{step}")
    for bits in BITS:
        save(rounded(model, bits), f"{bits}-bit")


@torch.no_grad()
def rounded(model, bits):
    """The layers' matrices, each block of 32 weights to its own scale."""
    model = copy.deepcopy(model)
    for weight in (w for w in model.gpt_neox.layers.parameters() if w.ndim == 2):
        blocks = weight.view(-1, 32)
        scale = blocks.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        blocks.copy_((blocks / scale).round() * scale)
    return model


def job_in(folder, *names):
    return {
        "models": [{"source": folder / name, "name": name} for name in names],
        "corpora": {"source": folder / "held-out.jsonl", "domain_field": "kind"},
        "protocols": {"context": 512},
        **{"engine": "torch", "device": "cpu", "executor": "local", "threads": 1},
        "out": folder / "whole",
    }


def make_series(corpora, folder):
    """What is there already is not made again."""
    held_out, training = texts_in(corpora)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "held-out.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in held_out))
    if not (folder / f"{BITS[-1]}-bit/tokenizer.json").exists():
        fine_tune(folder, training)
    *earlier, last = (f"step-{step}" for step in SAVED)
    gate = {"reference": {"source": folder / last, "name": last}}
    ray_eval.run(job_in(folder, *earlier))
    ray_eval.gate(job_in(folder, *(f"{bits}-bit" for bits in BITS)) | {"gate": gate})
