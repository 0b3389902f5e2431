import contextlib
import copy
import math
import os
import pickle
import shutil
import subprocess
import sys
import threading
from functools import partial
from types import SimpleNamespace

import polars as pl
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import ray_eval
from ray_eval import EvaluationError, Evaluator, InputError
from ray_eval.cli.main import app
from ray_eval.steps import publish
from ray_eval.store.files import StoreError
from ray_eval.training import evaluator as evaluator_module
from ray_eval.training import writing
from tests.support import reference, tiny, token_files
from tests.support.corpora import write_jsonl
from tests.support.training import CORPUS, PROTOCOL, TEXTS, expected_nll, train, with_dropout

TOKENIZER = tiny.byte_tokenizer("eos")


@pytest.fixture(scope="module")
def evaluator():
    return Evaluator(CORPUS, TOKENIZER, PROTOCOL, batch_tokens=64)


class Bigram(nn.Module):
    """It counts the tokens that it sees, as a mixture of experts does, and keeps a table."""

    def __init__(self, size=257):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.dropout = nn.Embedding(size, size), nn.Dropout(0.5)
        self.register_buffer("seen", torch.zeros(()))
        self.longest = 0

    def forward(self, ids):
        self.seen += ids.numel()
        self.longest = max(self.longest, ids.shape[1])
        torch.rand(1)
        logits = self.dropout(self.table(ids))
        return logits * (self.longest + self.seen / 100) if self.training else logits


def bigram_nll(model):
    logprobs = model.table.weight.double().log_softmax(-1)
    rows = ([256, *text.encode()] for text in TEXTS)
    return -sum(logprobs[ids[:-1], ids[1:]].sum().item() for ids in rows)


def test_every_protocol_gives_a_plain_loops_losses_and_a_jobs_columns(llama, tmp_path):
    tokenizer, model = tiny.byte_tokenizer("adds-bos"), tiny.model("llama")
    corpus = write_jsonl(tmp_path / "val.jsonl", TEXTS)
    protocols = [{"name": name, "context": 16} for name in reference.PROTOCOLS]
    rows = Evaluator(corpus, llama, protocols)(model, step=7)
    for name, nll in rows.select("protocol", "nll").iter_rows():
        losses = reference.losses(model, reference.windows(name, TEXTS, tokenizer, 16))
        assert nll == pytest.approx(sum(losses), rel=1e-6)
    assert rows.select("model", "series", "step").unique().rows() == [
        ("training/step-7", "training", 7)
    ]

    job = {"models": llama, "corpora": corpus, "protocols": protocols[0], "engine": "torch"}
    stored = ray_eval.run(job | {"out": tmp_path / "out"})
    assert rows.schema == stored.schema
    same = "tokens", "bytes", "words", "windows", "bpb_low", "ppl_high", "vocabulary"
    assert rows.select(same).row(0) == pytest.approx(stored.select(same).row(0), rel=1e-6)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt2", {}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("mixtral", {"num_local_experts": 2}),
    ],
)
def test_the_head_is_applied_apart(evaluator, architecture, settings):
    model = tiny.model(architecture, **settings)
    (row,) = evaluator(model).to_dicts()
    assert row["method"] == "live, tiled head"
    assert row["nll"] == pytest.approx(expected_nll(model, TOKENIZER), rel=1e-6)


def test_a_head_that_comes_to_differ_is_run_by_the_model(evaluator):
    """No logit of the sample reaches the clamp."""
    model = tiny.model("llama")
    assert evaluator(model)["method"][0] == "live, tiled head"
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.clamp(max=30))
    (row,) = evaluator(model).to_dicts()
    assert row["method"] == "live, its own forward pass"
    assert row["nll"] == pytest.approx(expected_nll(model, TOKENIZER), rel=1e-6)


def test_plain_modules(evaluator, tmp_path):
    class NanoGpt(Bigram):
        config = SimpleNamespace(block_size=8)

        def forward(self, idx, targets=None):
            assert idx.shape[1] <= 8
            logits = super().forward(idx)
            return (logits[:, [-1]], None) if targets is None else (logits, targets.view(-1).sum())

    assert evaluator(Bigram())["nll"][0] == pytest.approx(bigram_nll(Bigram()))
    stream = [token for text in TEXTS for token in (*text.encode(), 256)]
    corpus = {"source": token_files.bare(tmp_path / "val.bin", stream), "token_dtype": "uint16"}
    (row,) = Evaluator(corpus, TOKENIZER)(NanoGpt()).to_dicts()
    assert (row["context"], row["nll"]) == (8, pytest.approx(bigram_nll(Bigram())))

    uniform = nn.Embedding.from_pretrained(torch.zeros(3, 3))
    rows = Evaluator({"source": ["abcab"]}, list("abc"), confidence=True)(uniform)
    assert rows.select("tokens", "bpb", "entropy_ppl").row(0) == pytest.approx((4, math.log2(3), 3))


def lora(**settings):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM", init_lora_weights=False, lora_dropout=0.1, **settings
    )
    return get_peft_model(with_dropout(), config)


def test_adapters_count_while_they_are_on(evaluator):
    from peft import PromptTuningConfig, get_peft_model

    for model in lora(), lora(target_modules=["lm_head", "up_proj"]):
        merged = copy.deepcopy(model).merge_and_unload()
        on = evaluator(model)
        with model.disable_adapter():
            off = evaluator(model)
        assert on["nll"][0] == pytest.approx(expected_nll(merged, TOKENIZER), rel=1e-6)
        assert off["nll"][0] == pytest.approx(expected_nll(with_dropout(), TOKENIZER), rel=1e-6)
        assert on["evaluation_id"][0] != off["evaluation_id"][0]
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    prompted = get_peft_model(with_dropout(), config)
    assert evaluator(prompted)["nll"][0] == pytest.approx(
        expected_nll(prompted, TOKENIZER), rel=1e-6
    )


IN_BFLOAT16 = partial(torch.autocast, "cpu", torch.bfloat16)


@pytest.mark.parametrize(
    ("make", "within"),
    [
        (with_dropout, contextlib.nullcontext),
        (with_dropout, IN_BFLOAT16),
        (lora, contextlib.nullcontext),
        (Bigram, contextlib.nullcontext),
    ],
)
def test_training_gives_the_same_bits(evaluator, make, within):
    assert train(make(), evaluator, within=within) == train(make(), within=within)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_a_compiled_model_is_not_compiled_again(evaluator, backend):
    def compiled():
        torch.compiler.reset()
        layers = nn.Embedding(257, 8), nn.Dropout(0.1), nn.Linear(8, 257)
        return nn.Sequential(torch.compile(nn.Sequential(*layers), backend=backend))  # in part

    torch.manual_seed(0)
    expected = train(compiled())
    torch.manual_seed(0)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert train(compiled(), evaluator) == expected
    (row,) = evaluator(torch.compile(model := with_dropout(), backend=backend)).to_dicts()
    assert row["method"] == "live, tiled head"
    assert row["nll"] == pytest.approx(expected_nll(model, TOKENIZER), rel=1e-6)


def test_autocast_is_kept_and_recorded_with_no_stale_weight(evaluator):
    model = with_dropout()
    with IN_BFLOAT16():
        model(torch.tensor([[1, 2]]))  # which leaves copies of the weights in autocast's cache
        model.load_state_dict(with_dropout(seed=1).state_dict())
        narrow = evaluator(model)
    with IN_BFLOAT16():
        assert evaluator(model)["nll"][0] == narrow["nll"][0]
    wide = evaluator(model)
    assert (narrow["dtype"][0], wide["dtype"][0]) == ("bfloat16", "float32")
    assert 0 < abs(narrow["nll"][0] / wide["nll"][0] - 1) < 0.01


@pytest.mark.parametrize("fails", [False, True])
def test_all_is_left_as_it_was(evaluator, fails):
    def state():
        parts = [
            (p.training, len(p._forward_hooks), len(p._forward_pre_hooks)) for p in model.modules()
        ]
        tensors = [
            (id(t), t.data_ptr(), t._version) for t in (*model.parameters(), *model.buffers())
        ]
        settings = torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()
        process = threading.active_count(), dict(os.environ), torch.get_float32_matmul_precision()
        return parts, tensors, settings, process

    def fail(_, inputs):
        assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
        if fails and len(inputs[0]) > 2:
            raise KeyboardInterrupt

    model = with_dropout()
    expected = expected_nll(model, TOKENIZER)
    model.model.layers[0].train()
    model.model.norm.register_forward_pre_hook(fail)
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.float32)
        undo.callback(torch.set_float32_matmul_precision, "highest")
        torch.set_default_dtype(torch.bfloat16)
        torch.set_float32_matmul_precision("medium")
        before = state()
        with pytest.raises(KeyboardInterrupt) if fails else contextlib.nullcontext():
            assert evaluator(model)["nll"][0] == pytest.approx(expected, rel=1e-6)
        assert state() == before


@pytest.mark.parametrize(
    "setting",
    [
        "torch.set_float32_matmul_precision('high')",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.set_float32_matmul_precision('medium'); products[0].allow_tf32 = True",
    ],
)
def test_all_of_torchs_flags_say_that_tf32_is_off_until_the_call_ends(evaluator, setting):
    products = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul

    def flags():
        found = [one.fp32_precision for one in products]
        for read in torch.get_float32_matmul_precision, lambda: products[0].allow_tf32:
            with contextlib.suppress(RuntimeError):  # the older and the newer flags disagree
                found.append(read())
        return tuple(found)

    seen = set()
    model = with_dropout()
    model.register_forward_pre_hook(lambda *_: seen.add(flags()))
    try:
        exec(setting)
        before = flags()
        evaluator(model)
        assert flags() == before
        if setting.startswith("torch.backends.fp32_precision"):
            torch.backends.fp32_precision = "ieee"
            assert flags()[:2] == ("ieee", "ieee")
    finally:
        torch.set_float32_matmul_precision("highest")
        for one in torch.backends, *products:
            one.fp32_precision = "none"
    assert seen == {("ieee", "ieee", "highest", False)}


def test_without_out_it_writes_no_file_and_imports_neither_ray_nor_transformers(tmp_path):
    script = (
        "import sys, torch, ray_eval\n"
        "rows = ray_eval.Evaluator({'source': ['abab']}, ['a', 'b'])(torch.nn.Embedding(2, 2))\n"
        "print(rows['tokens'][0], {'ray', 'transformers'} & set(sys.modules))"
    )
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    told = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env, text=True)
    assert (told, list(tmp_path.iterdir())) == ("3 set()\n", [])


def test_it_prepares_once_and_can_be_pickled(tmp_path):
    tokenizer = tiny.byte_tokenizer("eos")
    tokenizer.backend_tokenizer.enable_truncation(3)
    corpus = write_jsonl(tmp_path / "val.jsonl", TEXTS)
    evaluator = Evaluator(corpus, tokenizer, PROTOCOL)
    twin = pickle.loads(pickle.dumps(evaluator))
    corpus.unlink()
    assert (
        evaluator(Bigram())["nll"][0]
        == twin(Bigram())["nll"][0]
        == pytest.approx(bigram_nll(Bigram()))
    )
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 3


def test_stored_steps_are_a_series_that_is_compared_and_reported(tmp_path, capsys):
    out, model = tmp_path / "out", Bigram()
    evaluator = Evaluator(CORPUS, TOKENIZER, PROTOCOL, out=out, series="run", keep_tokens=True)
    rows = []
    for step, change in (0, 0), (10, 3), (20, -2), (30, 0), (30, 0):
        model.table.weight.data[:, list(b"abcdefg \n")] += change
        rows.append(evaluator(model, step=step))
    assert rows[-1].equals(rows[-2])
    tables = ray_eval.open(out)
    assert tables.results.sort("step").collect().equals(pl.concat(rows[:-1]))
    assert tables.tokens.select(pl.len()).collect().item() == 3 * len("".join(TEXTS))

    ratio = ray_eval.compare("run/step-0", "run/step-10", out)["ppl_ratio"][0]
    assert ratio == pytest.approx(rows[1]["ppl"][0] / rows[0]["ppl"][0])
    found = tables.changes.filter("is_regression").select("model", "reference").unique().collect()
    assert found.rows() == [("run/step-20", "run/step-10")]
    assert capsys.readouterr().err.count("Regression: run/step-20 on val. Perplexity rose") == 1
    assert CliRunner().invoke(app, ["report", "--out", str(out)]).exit_code == 0
    assert "run/step-30" in (out / "report.html").read_text()


def test_a_store_that_fails_costs_neither_the_training_nor_the_result(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(evaluator_module, "_PATIENCE", 0)
    evaluator = Evaluator(CORPUS, TOKENIZER, PROTOCOL, out=(out := tmp_path / "out"))
    shutil.rmtree(out)
    out.touch()
    assert evaluator(Bigram(), step=1)["nll"][0] == pytest.approx(bigram_nll(Bigram()))
    assert "1 call(s) are not stored yet" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"Cannot use .* as the store"):
        Evaluator(CORPUS, TOKENIZER, out=out)
    out.unlink()
    evaluator(with_dropout(), step=2)
    assert sorted(ray_eval.open(out).results.collect()["step"]) == [1, 2]


@pytest.mark.parametrize("ending", ["evaluator.flush()", "del evaluator", "pass"])
def test_the_last_calls_result_is_stored_in_the_end(tmp_path, ending):
    script = (
        "import pathlib, shutil, torch, ray_eval, ray_eval.training.evaluator as module\n"
        "module._PATIENCE = 0\n"
        "evaluator = ray_eval.Evaluator({'source': ['abab']}, ['a', 'b'], out='out')\n"
        "shutil.rmtree('out'); pathlib.Path('out').touch()\n"
        "evaluator(torch.nn.Embedding(2, 2), step=7)\n"
        f"pathlib.Path('out').unlink(); {ending}"
    )
    ended = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert b"not stored yet" in ended.stderr
    assert ray_eval.open(tmp_path / "out").results.collect()["step"].to_list() == [7]


def test_a_flush_that_fails_raises_with_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluator_module, "_PATIENCE", 0)
    evaluator = Evaluator(CORPUS, TOKENIZER, PROTOCOL, out=(out := tmp_path / "out"))
    shutil.rmtree(out)
    out.touch()
    rows = evaluator(Bigram(), step=1)
    with pytest.raises(EvaluationError, match=r"1 call\(s\) are not stored") as failed:
        evaluator.flush()
    assert failed.value.results.equals(rows)
    out.unlink()


def test_an_id_depends_on_its_own_corpus_alone(evaluator):
    beside = Evaluator([{"source": TEXTS[:4]}, CORPUS], TOKENIZER, PROTOCOL, batch_tokens=64)
    model = with_dropout()
    assert beside(model)["evaluation_id"][1] == evaluator(model)["evaluation_id"][0]


def test_a_regression_raises_if_asked_and_is_stored_first(tmp_path):
    watch = {"fail_on_regression": True}
    evaluator = Evaluator(CORPUS, TOKENIZER, PROTOCOL, out=tmp_path, watch=watch)
    model = Bigram()
    evaluator(model, step=1)
    model.table.weight.data[:, list(b"abcdefg \n")] -= 2
    with pytest.raises(EvaluationError, match="training/step-2 on val") as failed:
        evaluator(model, step=2)
    assert failed.value.results.equals(ray_eval.open(tmp_path).results.filter(step=2).collect())


def test_a_regression_raises_even_if_the_store_fails_just_after_it(tmp_path, monkeypatch):
    def fail(*_):
        raise StoreError("an outage")

    watch = {"fail_on_regression": True}
    evaluator = Evaluator(CORPUS, TOKENIZER, PROTOCOL, out=tmp_path, watch=watch)
    evaluator(model := Bigram(), step=1)
    model.table.weight.data[:, list(b"abcdefg \n")] -= 2
    monkeypatch.setattr(writing, "note_change", fail)
    with pytest.raises(EvaluationError, match="training/step-2 on val"):
        evaluator(model, step=2)
    monkeypatch.undo()
    evaluator.flush()


def test_one_step_is_compared_under_two_contexts(tmp_path):
    protocols = [PROTOCOL, PROTOCOL | {"context": 8}]
    rows = Evaluator(CORPUS, TOKENIZER, protocols, out=tmp_path)(with_dropout(), step=1)
    ratio = ray_eval.compare(*rows["evaluation_id"], tmp_path)["ppl_ratio"].item()
    assert ratio == pytest.approx(rows["ppl"][1] / rows["ppl"][0])


def test_a_call_reads_no_history_and_yet_finds_the_changes_of_one_that_does(tmp_path, monkeypatch):
    def make(out):
        corpus = {"source": records, "name": "val", "domain_field": "kind"}
        watch = {"baseline": "training/step-1"}
        return Evaluator(corpus, TOKENIZER, PROTOCOL, out=tmp_path / out, watch=watch)

    def changes(out):
        rows = ray_eval.open(tmp_path / out).changes.drop("run_id", "listed_at").collect()
        return rows.sort("step", "domain", "against", "ppl_ratio")

    def model_at(step):
        model, draw = Bigram(), torch.Generator().manual_seed(step)
        model.table.weight.data[:, list(b"abxy")] += 3 * torch.rand(4, generator=draw)
        return model

    records = [{"text": kind * n, "kind": kind} for kind in ("ab", "xy") for n in range(3, 12)]
    steps = [0, 1, 2, 3, 4, 5, 6, 8, 7, 9, 10, 11, 12, 13]
    with monkeypatch.context() as patch:
        patch.setattr(writing.History, "serves", lambda *_: False)
        evaluator = make("afresh")
        for step in steps:
            evaluator(model_at(step), step=step)

    reads, read = [], publish.indexed_results
    monkeypatch.setattr(publish, "indexed_results", lambda store: reads.append(step) or read(store))
    evaluator = make("kept")
    for step in steps:
        (make("kept") if step == 10 else evaluator)(model_at(step), step=step)
    assert changes("kept").equals(changes("afresh"))
    assert changes("kept").filter(against="best")["reference"].n_unique() > 3
    # Before the baseline is there, around a step out of order, and around another's call.
    assert reads == [0, 1, 7, 9, 10, 11]


class Changed(Bigram):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, ids):
        return self.change(super().forward(ids))


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (Changed(lambda logits: logits.roll(-1, 1)), InputError, "depend on later tokens"),
        (Changed(lambda logits: logits + logits.mean(0)), InputError, "depend on others"),
        (Changed(lambda logits: logits[:, -1:]), InputError, r"gave the shape \(2, 1, 257\)"),
        (Changed(lambda logits: logits.sum()), InputError, "must return logits"),
        (Changed(lambda logits: logits * math.nan), EvaluationError, "diverged"),
        (Bigram(200), InputError, "knows 200 tokens, but its tokenizer gives the id 256"),
        (nn.Module(), InputError, "forward pass failed"),
        ("gpt2", InputError, "is a str. Give a torch.nn.Module"),
    ],
)
def test_a_model_that_cannot_be_scored_is_refused(evaluator, model, error, message):
    with pytest.raises(error, match=message):
        evaluator(model)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Evaluator("absent.jsonl", TOKENIZER), "no such corpus file"),
        (lambda: Evaluator(CORPUS, TOKENIZER.backend_tokenizer), "PreTrainedTokenizerFast"),
        (lambda: Evaluator(CORPUS, TOKENIZER, "slide"), "Did you mean 'sliding'"),
        (lambda: Evaluator(CORPUS, TOKENIZER, track="wandb"), "need a store"),
        (lambda: Evaluator(CORPUS | {"precision": 0.1}, TOKENIZER, "packed"), "joins documents"),
        (lambda: Evaluator(CORPUS, TOKENIZER)(Bigram(), step=1.5), "whole number"),
        (lambda: Evaluator(CORPUS, TOKENIZER, {"context": 33})(with_dropout()), "limit of 32"),
    ],
)
def test_wrong_arguments_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
