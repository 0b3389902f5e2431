"""How well the sampled KLD's interval holds the exact value. See docs/statistics.md.

Rounded copies of a real model continue prompts. At each position the exact KLD is computed, and
further tokens are drawn. A simulated gate draws its prompts from those, with one token a position.
"""

import argparse
import copy
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.table import Table
from ray_eval.stats.sampled_kld import LEAST_TOKENS, is_enough, sampled_kld

MODEL = "HuggingFaceTB/SmolLM2-135M"
BITS, GROUP = (4, 6, 8), 32
PROMPTS, PROMPT_TOKENS, LENGTH, DRAWS, BATCH = 512, 32, 64, 64, 64
DEFAULT_TOKENS = 8192
COVERAGE, FALSE_PASSES = 0.93, 0.05


def rounded(model, bits):
    """Rounds each group of a layer's weights to the nearest of 2**bits levels."""
    model = copy.deepcopy(model)
    most = 2 ** (bits - 1) - 1
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            groups = layer.weight.data.view(-1, GROUP)
            scale = groups.abs().amax(1, keepdim=True).clamp(min=1e-12) / most
            groups.copy_((groups / scale).round() * scale)
    return model


@torch.inference_mode()
def continued(server, reference, prompts):
    """Returns, by prompt and position, the exact KLD, and both losses of each draw."""
    fed, caches, steps = prompts, [None, None], []
    for _ in range(LENGTH):
        outputs = [
            model(fed, past_key_values=cache, logits_to_keep=1)
            for model, cache in zip((server, reference), caches, strict=True)
        ]
        caches = [output.past_key_values for output in outputs]
        q, p = (output.logits[:, -1].log_softmax(1) for output in outputs)
        drawn = torch.multinomial(q.exp(), DRAWS + 1, replacement=True)
        fed, others = drawn[:, :1], drawn[:, 1:]
        steps.append(((q.exp() * (q - p)).sum(1), -q.gather(1, others), -p.gather(1, others)))
    return [torch.stack(parts, 1).double().numpy() for parts in zip(*steps, strict=True)]


def pool_of(bits, data, cache):
    file = cache and cache / f"{bits}.npz"
    if file and file.exists():
        return list(np.load(file).values())
    torch.manual_seed(bits)
    text = (data / "wiki.test.raw").read_text()[:400_000]
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    starts = torch.randint(len(ids) - PROMPT_TOKENS, (PROMPTS, 1))
    prompts = ids[starts + torch.arange(PROMPT_TOKENS)]
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    server = rounded(reference, bits)
    batches = [continued(server, reference, some) for some in prompts.split(BATCH)]
    pool = [np.concatenate(parts) for parts in zip(*batches, strict=True)]
    if file:
        cache.mkdir(parents=True, exist_ok=True)
        np.savez(file, *pool)
    return pool


def simulated(nll, reference_nll, tokens, gates):
    """Returns each gate's estimate and the ends of its interval."""
    draw = np.random.default_rng(0)
    count = -(-tokens // LENGTH)
    assert is_enough(count * LENGTH, count)
    prompts = np.repeat(np.arange(count), LENGTH)
    positions = np.tile(np.arange(LENGTH), count)
    estimates = []
    for _ in range(gates):
        rows = draw.integers(PROMPTS, size=count)[prompts]
        drawn = rows, positions, draw.integers(DRAWS, size=len(rows))
        estimates.append(sampled_kld(prompts, nll[drawn], reference_nll[drawn]))
    return np.array(estimates).T


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--gates", type=int, default=4000)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the draws")
    arguments = parser.parse_args()
    headers = "exact KLD", "mean estimate", "median interval", "covered", "passes at its limit"
    table = Table("bits", "tokens", *headers, "target")
    for bits in BITS:
        exact, nll, reference_nll = pool_of(bits, arguments.data, arguments.cache)
        truth = exact.mean()
        for tokens in LEAST_TOKENS, DEFAULT_TOKENS:
            value, low, high = simulated(nll, reference_nll, tokens, arguments.gates)
            covered, passed = np.mean((low <= truth) & (truth <= high)), np.mean(high <= truth)
            holds = covered >= COVERAGE and passed <= FALSE_PASSES
            table.add(
                *(str(bits), f"{tokens:,}", f"{truth:.4g}", f"{value.mean():.4g}"),
                f"{np.median(low / value) - 1:+.0%} to {np.median(high / value) - 1:+.0%}",
                *(f"{covered:.1%}", f"{passed:.1%}"),
                table.verdict(f"{COVERAGE:.0%}, {FALSE_PASSES:.0%}", holds),
            )
    print(table)
    sys.exit(bool(table.misses))


if __name__ == "__main__":
    main()
