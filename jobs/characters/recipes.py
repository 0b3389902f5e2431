"""Trains the character model under three recipes, with three seeds each, and scores it as it goes.

python jobs/characters/recipes.py && ray-eval compare base decay
"""

import itertools

import torch
from train import ALPHABET, HELD_OUT, train

import ray_eval

RECIPES = {"base": {}, "decay": {"weight_decay": 0.02}, "faster": {"lr": 1e-2}}
STEPS, EVERY, RUNS = 200, 50, 3


def main():
    torch.set_num_threads(1)  # more would only wait for each other, on so small a model
    paragraphs = [one for page in HELD_OUT for one in page["text"].split("\n\n") if len(one) > 100]
    seeds = itertools.count(1)
    for recipe, settings in RECIPES.items():
        for seed in itertools.islice(seeds, RUNS):
            evaluate = ray_eval.Evaluator(
                {"source": paragraphs, "name": "held-out"},
                list(ALPHABET),
                {"name": "single-pass", "context": 64},
                out="ray-eval-out",
                series=f"{recipe}-seed{seed}",
            )
            for step, model in train(STEPS, seed, **settings):
                if step and step % EVERY == 0:
                    bpb = evaluate(model, step)["bpb"].item()
            print(f"{recipe}-seed{seed}: {bpb:.3f} bits per byte")


if __name__ == "__main__":
    main()
