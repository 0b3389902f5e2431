"""What real processes on gloo see. `ranks.py` is their program."""

import json
import math

import pytest

import ray_eval
from tests.support import tiny
from tests.support.processes import command
from tests.support.sampled import records
from tests.support.training import (
    CORPUS,
    PROTOCOL,
    QUIZ,
    TEXTS,
    expected_answers,
    expected_nll,
    with_dropout,
)

TOKENIZER = tiny.byte_tokenizer("eos")


def run_ranks(folder, *arguments):
    """Returns, by case, what each rank saw."""
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    with command(folder, *arguments, cwd=folder, env=env, module="tests.training.ranks") as run:
        pass
    assert run.status == 0, run.stderr
    ranks = [json.loads(file.read_text()) for file in sorted(folder.glob("?.json"))]
    assert len(ranks) == 3
    return {case: [rank[case] for rank in ranks] for case in ranks[0]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def seen(folder):
    return run_ranks(folder)


def the_row(of_ranks):
    assert of_ranks[0] == of_ranks[1] == of_ranks[2]
    assert isinstance(of_ranks[0], list), of_ranks[0]
    return of_ranks[0][0]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fsdp1", "fsdp-head"])
def test_every_rank_gets_the_same_row_in_which_each_token_counts_once(seen, wrapper):
    for case, texts in (wrapper, TEXTS), (f"{wrapper}/one window", TEXTS[:1]):
        row = the_row(seen[case])
        assert (row["tokens"], row["method"]) == (len("".join(texts)), "live, tiled head")
        assert row["nll"] == pytest.approx(expected_nll(with_dropout(), TOKENIZER, texts), rel=1e-6)
    assert seen[wrapper][0][0]["nll"] == seen["alone"][0][0]["nll"]
    assert seen[f"{wrapper}/same bits"] == [True] * 3
    assert row["parameters"] == (None if wrapper == "fsdp1" else with_dropout().num_parameters())


def check_lightning(of_ranks):
    for found in of_ranks:
        assert found["ppl"] == pytest.approx(found["expected"], rel=1e-5)
        assert found["same bits"]


def test_lightning_scores_under_fsdp_and_trains_as_without(seen):
    check_lightning(seen["lightning"])


@pytest.mark.long
def test_lightning_does_so_however_the_module_is_sharded(tmp_path):
    seen = run_ranks(tmp_path, "lightning")
    assert len(seen) == 4
    for of_ranks in seen.values():
        check_lightning(of_ranks)


def test_the_ranks_share_the_work(seen):
    assert max(seen["share"]) < 0.5


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "fsdp-head", "fsdp-no-mask"])
def test_a_task_gets_a_plain_loops_answers_and_leaves_training_alone(seen, wrapper):
    model = tiny.model("bloom") if wrapper == "fsdp-no-mask" else with_dropout()
    row = the_row(seen[f"{wrapper}/task"])
    assert (row["acc"], row["nll"]) == pytest.approx(expected_answers(model, TOKENIZER), rel=1e-6)
    assert seen[f"{wrapper}/task/same bits"] == [True] * 3


def test_the_ranks_feed_each_prompt_once_in_equally_many_passes(seen):
    passes = seen["task/passes"]
    assert len(passes[0]) == len(passes[1]) == len(passes[2])
    samples = 9  # two choose the path, three try sharing, and four try it on a long row
    prompts = sum(len(record["context"]) for record in QUIZ)
    assert prompts < sum(sum(of_rank[samples:]) for of_rank in passes) < 2 * prompts


def test_the_dtype_is_that_of_the_gathered_weights(seen):
    row = the_row(seen["bfloat16"])
    assert row["dtype"] == "bfloat16"
    assert row["nll"] == pytest.approx(expected_nll(with_dropout(), TOKENIZER), rel=0.01)


def test_the_checkpoint_that_the_ranks_saved_gives_their_figure(seen, folder, gpt2, llama):
    model = {"source": folder / "checkpoint", "base": llama, "tokenizer": gpt2, "engine": "torch"}
    job = {"models": model, "corpora": CORPUS, "protocols": PROTOCOL, "out": folder / "later"}
    assert len(list((folder / "checkpoint").glob("*.distcp"))) == 3
    assert ray_eval.run(job)["nll"][0] == pytest.approx(the_row(seen["fsdp"])["nll"], rel=1e-6)


def test_every_rank_stops_at_the_same_sample(seen):
    row = the_row(seen["sample"])
    texts = [record["text"] for record in records(1500)]
    true = math.exp(expected_nll(with_dropout(), TOKENIZER, texts) / len("".join(texts)))
    assert row["share_scored"] < 1
    assert row["ppl_corpus_low"] < true < row["ppl_corpus_high"] < 1.1 * row["ppl"]


def test_a_regression_raises_on_every_rank_once_it_is_stored(seen, folder):
    for told in *seen["regression"], *seen["regression by group"]:
        assert told.startswith("EvaluationError: Regression: training/step-")
    assert sorted(ray_eval.open(folder / "watched").results.collect()["step"]) == [1, 2, 3]


def test_one_rank_writes(seen, folder):
    assert seen["writes"] == [True, False, False]
    stored = ray_eval.open(folder / "out").results.select("evaluation_id", "step").collect()
    assert stored.rows() == [(the_row(seen["stored"])["evaluation_id"], 5)]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("other weights", "The ranks hold different models"),
        ("other text", "The ranks differ in their corpora"),
        ("tensor parallel", "data-parallel `group`"),
    ],
)
def test_ranks_that_cannot_share_are_all_told_so(seen, case, message):
    assert [message in told for told in seen[case]] == [True] * 3


def test_tensor_parallel_ranks_score_together_given_their_group(seen):
    expected = expected_nll(tiny.model("llama", intermediate_size=66), TOKENIZER)
    assert [rows[0]["nll"] for rows in seen["by group"]] == pytest.approx([expected] * 3, rel=1e-6)
