import math

import pytest
import torch

from ray_eval import Model
from ray_eval.engines.base import EngineSpec
from ray_eval.engines.catalog import load_engine
from tests.support.by_hand import Table
from tests.support.finding import find_checkpoint


class Peeks(Table):
    def forward(self, ids):
        return self.logits[ids.flip(1) % 2]


class MixesRows(Table):
    def forward(self, ids):
        return self.logits[ids % 2] * len(ids)


class LastOnly(Table):
    def forward(self, ids):
        return self.logits[ids[:, -1:] % 2]


@pytest.mark.parametrize("mask", [None, -math.inf, -1e9, -1e4])
@pytest.mark.parametrize(
    ("cheat", "message"),
    [(Peeks, "later tokens"), (MixesRows, "depend on others"), (LastOnly, "for every position")],
)
def test_a_module_that_would_cheat_fails_however_it_masks_its_logits(cheat, message, mask):
    module = cheat([[0.9, 0.1], [0.2, 0.8]])
    if mask:
        module.logits.data = torch.nn.functional.pad(module.logits.data, (0, 500), value=mask)
    own = find_checkpoint(Model(factory=lambda: (module, "ab"))).own
    with pytest.raises(ValueError, match=message):
        load_engine(EngineSpec("torch", "", "float32", "cpu", 32, threads=2, own=own))
