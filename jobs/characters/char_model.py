"""A plain torch module over characters, and the factory that job.yaml names."""

import torch
from torch import nn


class CharModel(nn.Module):
    def __init__(self, alphabet_size, width=128):
        super().__init__()
        self.embed = nn.Embedding(alphabet_size, width)
        self.recur = nn.GRU(width, width, batch_first=True)
        self.predict = nn.Linear(width, alphabet_size)

    def forward(self, ids):
        """Ids of (batch, length) give the next character's logits at every position."""
        return self.predict(self.recur(self.embed(ids))[0])


def load(checkpoint):
    saved = torch.load(checkpoint, map_location="cpu")
    model = CharModel(len(saved["alphabet"]))
    model.load_state_dict(saved["weights"])
    return model, saved["alphabet"]
