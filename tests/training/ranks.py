"""Run as a program: three processes on gloo try each case, and write down what they saw."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from ray_eval import Evaluator
from ray_eval.store.files import StoreFiles
from tests.support import tiny
from tests.support.sampled import records
from tests.support.training import CORPUS, PROTOCOL, QUIZ, TEXTS, train, with_dropout
from tests.training import lightning_ranks

RANKS = 3


def sharded(head_apart=False, **settings):
    model, mesh = with_dropout(), init_device_mesh("cpu", (RANKS,))
    for part in *model.model.layers, *[model.lm_head] * head_apart, model:
        fully_shard(part, mesh=mesh, **settings)
    return model


def wrapped():
    """It is sharded by FSDP's first version."""
    policy = ModuleWrapPolicy({LlamaDecoderLayer})
    cpu = torch.device("cpu")
    return FullyShardedDataParallel(with_dropout(), auto_wrap_policy=policy, device_id=cpu)


def sharded_bloom():
    """It raises inside its forward pass when it is given the mask of a tree."""
    model, mesh = tiny.model("bloom").train(), init_device_mesh("cpu", (RANKS,))
    for part in *model.transformer.h, model:
        fully_shard(part, mesh=mesh)
    return model


def inputs_to(model, evaluator):
    """Returns the number of tokens in each forward pass of a call."""
    fed = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
    evaluator(model)
    return fed


def tensor_parallel():
    model = tiny.model("llama", intermediate_size=66)
    plan = {
        "gate_proj": ColwiseParallel(),
        "up_proj": ColwiseParallel(),
        "down_proj": RowwiseParallel(),
    }
    for layer in model.model.layers:
        parallelize_module(layer.mlp, init_device_mesh("cpu", (RANKS,)), plan)
    return model


def told(call):
    try:
        return json.loads(call().write_json())
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def cases(rank, folder):
    tokenizer = tiny.byte_tokenizer("eos")
    evaluator = Evaluator(CORPUS, tokenizer, PROTOCOL, batch_tokens=32)
    one_window = Evaluator({"source": TEXTS[:1]}, tokenizer, PROTOCOL)
    makers = {
        "ddp": lambda: DistributedDataParallel(with_dropout()),
        "fsdp": sharded,
        "fsdp-head": lambda: sharded(head_apart=True, reshard_after_forward=False),
    }
    for name, make in (makers | {"fsdp1": wrapped}).items():
        yield name, told(lambda make=make: evaluator(make(), step=0))
        yield f"{name}/one window", told(lambda make=make: one_window(make()))
        runs = [train(make(), evaluate, steps=2, seed=rank) for evaluate in (one_window, None)]
        yield f"{name}/same bits", runs[0] == runs[1]
    yield (
        "bfloat16",
        told(lambda: evaluator(sharded(mp_policy=MixedPrecisionPolicy(torch.bfloat16)))),
    )

    quiz = Evaluator({"source": QUIZ}, tokenizer, batch_tokens=32)
    for name, make in (makers | {"fsdp-no-mask": sharded_bloom}).items():
        yield f"{name}/task", told(lambda make=make: quiz(make()))
        runs = [train(make(), evaluate, steps=2, seed=rank) for evaluate in (quiz, None)]
        yield f"{name}/task/same bits", runs[0] == runs[1]
    yield "task/passes", inputs_to(sharded(), quiz)

    yield "lightning", lightning_ranks.compare("fsdp", evaluator)

    dcp.save(sharded().state_dict(), checkpoint_id=folder / "checkpoint")

    fed, model = [], with_dropout()
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
    evaluator(model)
    shared, fed[:] = sum(fed), []
    yield "alone", told(lambda: evaluator(model, group=False))
    yield "share", shared / sum(fed)

    yield "other weights", told(lambda: evaluator(with_dropout(seed=rank)))
    yield "other text", told(lambda: Evaluator({"source": TEXTS[rank::RANKS]}, tokenizer)(model))
    yield "tensor parallel", told(lambda: evaluator(tensor_parallel()))
    own_group, _ = dist.new_subgroups(1)
    yield "by group", told(lambda: evaluator(tensor_parallel(), group=own_group))

    many = {"source": records(1500), "precision": 0.1}
    yield "sample", told(lambda: Evaluator(many, tokenizer, PROTOCOL)(sharded()))

    watch = {"fail_on_regression": True}
    watching = Evaluator(CORPUS, tokenizer, PROTOCOL, out=folder / "watched", watch=watch)
    watching(tiny.model("llama", initializer_range=0.01), 1)
    yield "regression", told(lambda: watching(tiny.model("llama", initializer_range=1.0), 2))
    worse = tiny.model("llama", seed=1, initializer_range=1.0)
    yield "regression by group", told(lambda: watching(worse, 3, group=own_group))

    written, write = [], StoreFiles.write

    def counted(store, file, content):
        written.extend([file] * store.root.is_local)
        write(store, file, content)

    StoreFiles.write = counted
    yield (
        "stored",
        told(lambda: Evaluator(CORPUS, tokenizer, PROTOCOL, out=folder / "out")(model, 5)),
    )
    yield "writes", bool(written)


def lightning_cases(rank, folder):
    evaluator = Evaluator(CORPUS, tiny.byte_tokenizer("eos"), PROTOCOL, batch_tokens=32)
    for name in lightning_ranks.CASES:
        yield name, lightning_ranks.compare(name, evaluator)


def main(rank, folder, cases):
    torch.set_num_threads(1)
    meeting, timeout = f"file://{folder}/rendezvous", timedelta(seconds=180)
    dist.init_process_group("gloo", meeting, timeout, RANKS, rank)
    (folder / f"{rank}.json").write_text(json.dumps(dict(cases(rank, folder))))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    arguments = Path(sys.argv[1]), lightning_cases if sys.argv[2:] == ["lightning"] else cases
    torch.multiprocessing.start_processes(main, arguments, RANKS, start_method="fork")
