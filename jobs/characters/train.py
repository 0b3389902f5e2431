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


def main():
    WORK.mkdir(exist_ok=True)
    pages = [{"id": name, "text": text} for name, text in topics.items()]
    held_out = pages[::6]
    training = [page for page in pages if page not in held_out]
    for name, records in ("training", training), ("held-out", held_out):
        (WORK / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))

    alphabet = "".join(sorted(set("".join(topics.values()))))
    ids = torch.tensor([alphabet.index(c) for page in training for c in page["text"]])
    torch.manual_seed(0)
    model = CharModel(len(alphabet))
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for step in range(SAVED_STEPS[-1] + 1):
        if step in SAVED_STEPS:
            torch.save(
                {"weights": model.state_dict(), "alphabet": alphabet}, WORK / f"step-{step}.pt"
            )
        rows = ids[torch.randint(len(ids) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
        loss = torch.nn.functional.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"Saved {len(SAVED_STEPS)} checkpoints over {len(alphabet)} characters in {WORK}")


if __name__ == "__main__":
    main()
