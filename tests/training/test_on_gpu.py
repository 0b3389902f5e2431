"""The Evaluator on a GPU, with the one rank of NCCL that a single card allows."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

# A machine that is only being checked may lack what a job needs.
pytest.importorskip("polars")
pytest.importorskip("pydantic")

import ray_eval
from tests.support import tiny
from tests.support.training import (
    CORPUS,
    PROTOCOL,
    QUIZ,
    TEXTS,
    expected_answers,
    expected_nll,
    train,
    with_dropout,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

TOKENIZER = tiny.byte_tokenizer("eos")


@pytest.fixture(scope="module", autouse=True)
def _nccl(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        meeting = f"file://{tmp_path_factory.mktemp('nccl')}/rendezvous"
        dist.init_process_group("nccl", meeting, world_size=1, rank=0, device_id=0)
        yield
        dist.destroy_process_group()


def sharded(model):
    for part in *model.model.layers, model:
        fully_shard(part)
    return model


@pytest.mark.parametrize("wrap", [lambda model: model, DistributedDataParallel, sharded])
def test_it_gives_a_plain_loops_values_and_leaves_training_alone(wrap):
    def model():
        return wrap(with_dropout().cuda())

    text = ray_eval.Evaluator(CORPUS, TOKENIZER, PROTOCOL)
    (row,) = text(model()).to_dicts()
    assert row["nll"] == pytest.approx(expected_nll(with_dropout(), TOKENIZER, TEXTS), rel=1e-6)
    assert row["hardware"] == f"1 × {torch.cuda.get_device_name()}"
    assert row["method"] == "live, tiled head"

    (row,) = ray_eval.Evaluator({"source": QUIZ}, TOKENIZER)(model()).to_dicts()
    expected = expected_answers(with_dropout(), TOKENIZER)
    assert (row["acc"], row["nll"]) == pytest.approx(expected, rel=1e-6)

    assert train(model(), text, steps=2) == train(model(), steps=2)


def test_it_scores_under_the_callers_autocast():
    evaluator = ray_eval.Evaluator(CORPUS, TOKENIZER, PROTOCOL)
    with torch.autocast("cuda", torch.bfloat16):
        (row,) = evaluator(with_dropout().cuda()).to_dicts()
    assert row["dtype"] == "bfloat16"
    assert row["nll"] == pytest.approx(expected_nll(with_dropout(), TOKENIZER, TEXTS), rel=1e-2)


def test_a_regression_is_raised(tmp_path):
    watch = {"fail_on_regression": True}
    evaluator = ray_eval.Evaluator(CORPUS, TOKENIZER, PROTOCOL, out=tmp_path, watch=watch)
    evaluator(sharded(tiny.model("llama", initializer_range=0.01).cuda()), 1)
    with pytest.raises(ray_eval.EvaluationError, match="regress"):
        evaluator(sharded(tiny.model("llama", initializer_range=1.0).cuda()), 2)
