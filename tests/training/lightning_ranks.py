"""Fits with the real Lightning under its sharding strategies, in a rank that has joined gloo."""

import math
import os

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from tests.support import tiny
from tests.support.corpora import letters
from tests.support.training import CURVE, TEXTS, expected_nll, with_dropout

ROWS = torch.tensor([list(letters(12, seed).encode()) for seed in range(24)])


class OnCpus(FSDPStrategy):
    """Lightning wraps the module in the same way, but names the device by a GPU's number."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = with_dropout()

    def training_step(self, ids):
        return self.net(ids, labels=ids).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


class WithKeywords(Module):
    def forward(self, **inputs):
        return self.net(**inputs)


class FullySharded(Module):
    def configure_model(self):
        for part in *self.net.model.layers, self:
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, ids):
        return self(ids)

    def forward(self, ids):
        return self.net(ids, labels=ids).loss


CASES = {
    "fsdp": (Module, lambda: OnCpus(auto_wrap_policy={LlamaDecoderLayer}), None),
    "flattened": (Module, lambda: OnCpus(use_orig_params=False), None),
    "keywords": (WithKeywords, lambda: OnCpus(auto_wrap_policy={LlamaDecoderLayer}), None),
    "fsdp2": (FullySharded, lambda: ModelParallelStrategy(dist.get_world_size(), 1), "net"),
}


def fit(kind, strategy, *callbacks):
    """Returns the trainer, and the whole weights that it ends with."""
    os.environ["LOCAL_RANK"] = str(dist.get_rank())  # so that it starts no processes
    off = "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=strategy,
        max_steps=3,
        callbacks=list(callbacks),
        **dict.fromkeys(off, False),
    )
    module = kind()
    torch.manual_seed(0)
    trainer.fit(module, torch.utils.data.DataLoader(ROWS, batch_size=2))
    state = get_model_state_dict(trainer.model, options=StateDictOptions(full_state_dict=True))
    return trainer, {name.removeprefix("net."): weight for name, weight in state.items()}


def compare(case, evaluator):
    kind, strategy, attribute = CASES[case]
    _, plain = fit(kind, strategy())
    trainer, weights = fit(kind, strategy(), evaluator.for_lightning(2, attribute=attribute))
    whole = with_dropout()
    whole.load_state_dict(weights)
    return {
        "ppl": trainer.callback_metrics[f"{CURVE}/ppl"].item(),
        "expected": math.exp(expected_nll(whole, tiny.byte_tokenizer("eos")) / len("".join(TEXTS))),
        "same bits": all(torch.equal(weights[name], plain[name]) for name in plain),
    }
