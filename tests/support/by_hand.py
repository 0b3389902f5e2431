"""Models over characters whose perplexity can be worked out on paper."""

import torch
from torch import nn


class Table(nn.Module):
    """Row n holds the probabilities of what follows character n."""

    def __init__(self, rows):
        super().__init__()
        self.logits = nn.Parameter(torch.tensor(rows, dtype=torch.float32).log())

    def forward(self, ids):
        return self.logits[ids]


def always(probabilities, characters):
    return lambda: (Table([probabilities] * len(probabilities)), characters)
