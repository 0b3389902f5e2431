"""Engines whose answers have a closed form."""

import math

import numpy as np


class Formula:
    """Its loss is a function of a window's ids, given for every token but the first."""

    method = hardware = "formula"
    can_swap = True

    def __init__(self, loss):
        self.loss, self.seen = loss, []

    def swap(self, spec):
        pass

    def close(self):
        pass

    def score(self, windows):
        self.seen += windows
        return [{"logprob": -np.asarray(self.loss(w.ids), float)[w.targets[1:]]} for w in windows]


def uniform(size=256):
    return Formula(lambda ids: np.full(len(ids) - 1, math.log(size)))


def scrambled_loss(ids):
    """Depends on the token and on all before it in the window, so any slip changes a sum."""
    return (np.cumsum(ids)[:-1] * 31 + ids[1:] * 17) % 101 / 13
