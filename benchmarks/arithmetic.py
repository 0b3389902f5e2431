"""What a model needs of the hardware, and the most that the hardware gives."""

import time
from functools import partial

import torch

from ray_eval.engines import cpu


def flops(body, mlp, layers, width, vocabulary, windows, fed, scored):
    """`body` counts the weights in all the layers' matrices, and `mlp` those in one MLP.

    Causal attention counts as half. The last MLP and the head are needed at scored positions only.
    """
    everywhere = body - mlp + layers * width * fed
    return 2 * (windows * fed * everywhere + scored * (mlp + width * vocabulary))


def best_matrix_rate(shapes, dtype, device):
    """Operations a second, in the fastest of several kernels at the best of these shapes."""
    rates = []
    for rows, inner, columns in shapes:
        left, weight = (torch.randn(n, inner, dtype=dtype, device=device) for n in (rows, columns))
        products = [
            partial(torch.matmul, left, right) for right in (weight.T, weight.T.contiguous())
        ]
        if cpu.can_pack(weight):
            products.append(partial(cpu.packed(weight), left, None))
        rates += [2 * rows * inner * columns / _seconds(product) for product in products]
    return max(rates)


def _seconds(product):
    """Over half a second, since a single call would show a burst that cannot be kept up."""
    product().sum().item()
    began, calls = time.perf_counter(), 0
    while time.perf_counter() - began < 0.5:
        for _ in range(4):
            result = product()
        result[0, 0].item()  # waits for a GPU
        calls += 4
    return (time.perf_counter() - began) / calls
