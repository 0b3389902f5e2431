"""Trains a character model on Python's own help pages, and saves checkpoints on the way.

python jobs/characters/train.py && ray-eval run jobs/characters/job.yaml
"""

import json
from pathlib import Path
from pydoc_data.topics import topics

import torch
from char_model import CharModel

WORK = Path(__file__).parent / "work"
SAVED_STEPS = (0, 10, 30, 100, 300, 600)
BATCH, LENGTH = 32, 64

PAGES = [{"id": name, "text": text} for name, text in topics.items()]
HELD_OUT = PAGES[::6]
TRAINING = [page for page in PAGES if page not in HELD_OUT]
ALPHABET = "".join(sorted(set("".join(topics.values()))))


def train(steps, seed=0, lr=5e-3, weight_decay=0.01):
    """Yields each step's number, from 0, with the model as it then is."""
    ids = torch.tensor([ALPHABET.index(c) for page in TRAINING for c in page["text"]])
    torch.manual_seed(seed)
    model = CharModel(len(ALPHABET))
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=weight_decay)
    yield 0, model
    for step in range(1, steps + 1):
        rows = ids[torch.randint(len(ids) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
        loss = torch.nn.functional.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield step, model


def main():
    WORK.mkdir(exist_ok=True)
    for name, records in ("training", TRAINING), ("held-out", HELD_OUT):
        (WORK / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    for step, model in train(SAVED_STEPS[-1]):
        if step in SAVED_STEPS:
            saved = {"weights": model.state_dict(), "alphabet": ALPHABET}
            torch.save(saved, WORK / f"step-{step}.pt")
    print(f"Saved {len(SAVED_STEPS)} checkpoints over {len(ALPHABET)} characters in {WORK}")


if __name__ == "__main__":
    main()
