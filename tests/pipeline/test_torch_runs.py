import re
import shutil

import polars as pl
import pytest
import torch
from markdown_it import MarkdownIt

import ray_eval
from ray_eval.corpus import pieces, shards
from ray_eval.pipeline.dry_run import dry_run
from ray_eval.steps import workloads
from tests.pipeline.conftest import TEXTS
from tests.support import reference, tiny
from tests.support.corpora import letters, texts_of, write_jsonl
from tests.support.faults import Script


@pytest.fixture
def forbid_workers(monkeypatch):
    return lambda: monkeypatch.setattr(workloads, "load_engine", None)


@pytest.fixture
def quick_engine(monkeypatch, tmp_path):
    """For tests of what is scored, whose workers need not wait for torch."""
    monkeypatch.setattr(workloads, "load_engine", Script(tmp_path / "script", seconds=0))


def test_every_protocol_matches_a_plain_loop(job, llama, gpt2):
    protocols = [*reference.PROTOCOLS, {"name": "hf", "stride": tiny.LIMIT}]
    results = ray_eval.run(
        job | {"models": [llama, gpt2], "protocols": protocols, "keep_tokens": True, "workers": 1}
    )
    assert len(results) == 20
    assert results["listed_at"].is_sorted()

    names = "results", "domains", "documents", "spans", "positions", "histogram", "tokens"
    tables = {name: pl.read_parquet(f"{job['out']}/{name}/**/*.parquet") for name in names}
    assert tables["results"].sort("evaluation_id").equals(results.sort("evaluation_id"))
    for row in results.iter_rows(named=True):
        expected = reference.evaluate(
            row["model"], row["protocol"], TEXTS, tiny.LIMIT, row["stride"]
        )
        own = {
            name: table.filter(evaluation_id=row["evaluation_id"]) for name, table in tables.items()
        }
        assert own["tokens"]["nll"].to_list() == pytest.approx(expected, abs=1e-4)
        for name in "results", "domains", "documents", "spans", "positions":
            assert own[name]["tokens"].sum() == own["histogram"]["tokens"].sum() == len(expected)
            assert own[name]["nll"].sum() == pytest.approx(sum(expected), rel=1e-6)

    assert not list((job["out"] / "shards").rglob("*.parquet"))
    record = results.filter(model=str(llama), protocol="packed").row(0, named=True)
    assert (record["join"], record["prefix_token"], record["dtype"]) == ("eos", 257, "float32")
    assert f'"torch": "{torch.__version__}"' in record["versions"]
    assert "thread" in record["hardware"]


@pytest.mark.long
def test_one_two_and_three_workers_give_the_same_bits(job, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_SHARD_TOKENS", 200)
    write_jsonl(job["corpora"][0], ["ab", letters(20_000), *TEXTS])
    spans, results = [], []
    for workers in 1, 2, 3:
        out = tmp_path / f"by-{workers}"
        row = ray_eval.run(job | {"workers": workers, "threads": 1, "out": out})
        results.append(row.drop("created_at", "listed_at", "worker_seconds"))
        spans.append(ray_eval.open(out).spans.collect())
    assert all(results[0].equals(other) for other in results[1:])
    assert all(spans[0].equals(other) for other in spans[1:])


@pytest.mark.usefixtures("quick_engine")
def test_nothing_is_scored_twice_under_any_name(job, llama, tmp_path, forbid_workers):
    (planned,) = dry_run(ray_eval.Job(**job))
    first = ray_eval.run(job)
    assert (planned["windows"], planned["tokens_to_score"]) == first.select(
        "windows", "tokens"
    ).row(0)

    forbid_workers()
    leftover = job["out"] / "shards" / first["evaluation_id"][0] / "first"
    leftover.mkdir(parents=True)
    assert ray_eval.run(job).equals(first)
    assert not leftover.exists()
    assert dry_run(ray_eval.Job(**job))[0]["tokens_to_score"] == 0
    copy = shutil.copytree(llama, tmp_path / "copy")
    both = ray_eval.run(job | {"models": [llama, copy]})
    assert both["model"].to_list() == [str(llama), str(copy)]
    assert both.select("evaluation_id", "nll", "created_at").n_unique() == 1
    assert len(ray_eval.open(job["out"]).results.collect()) == 2


@pytest.mark.usefixtures("quick_engine")
def test_two_models_under_one_name_are_warned_of_and_not_compared(job, llama, gpt2):
    job["models"] = [{"source": source, "name": "twin"} for source in (llama, gpt2)]
    assert len(ray_eval.run(job | {"workers": 1})) == 2
    assert "2 results of the job are called twin on" in (job["out"] / "summary.md").read_text()
    stored = ray_eval.open(job["out"])
    assert stored.changes.collect().is_empty()
    assert stored.latest.collect()["model_source"].to_list() == [str(gpt2)]


@pytest.mark.usefixtures("quick_engine")
def test_asking_for_tokens_or_a_rescore_scores_again(job, llama):
    job["models"] = [{"source": llama, "name": name} for name in ("a", "b")]
    first = ray_eval.run(job)
    assert ray_eval.open(job["out"]).tokens.collect().is_empty()
    with_tokens = ray_eval.run(job | {"keep_tokens": True})
    again = ray_eval.run(job | {"models": job["models"][:1]}, rescore=True)

    assert first["created_at"][0] < with_tokens["created_at"][0] < again["created_at"][0]
    stored = ray_eval.open(job["out"])
    assert stored.results.collect()["created_at"].to_list() == [again["created_at"][0]] * 2
    assert len(stored.tokens.collect()) == first["tokens"][0]


@pytest.mark.long
def test_broken_models_fail_alone_and_are_tried_again(job, llama, tmp_path):
    half, poisoned, mute = (
        shutil.copytree(llama, tmp_path / name) for name in ("half", "nan", "mute")
    )
    weights = half / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    (mute / "tokenizer.json").write_text("{")
    model = tiny.model("llama")
    model.model.embed_tokens.weight.data[ord("n")] = torch.nan
    model.save_pretrained(poisoned)

    with pytest.raises(ray_eval.EvaluationError) as failure:
        ray_eval.run(job | {"models": [half, poisoned, mute, llama], "workers": 2})
    of_half, of_poisoned, of_mute = str(failure.value).splitlines()
    assert "did not load" in of_half
    assert f"of document '{len(TEXTS) - 1}' is nan" in of_poisoned
    assert "tokenizer did not load" in of_mute
    assert failure.value.results["model"].to_list() == [str(llama)]
    assert ray_eval.open(job["out"]).results.collect()["model"].to_list() == [str(llama)]

    tiny.model("llama", seed=1).save_pretrained(half)
    expected = reference.evaluate(half, "sliding", TEXTS, tiny.LIMIT)
    assert ray_eval.run(job | {"models": [half]})["nll"][0] == pytest.approx(
        sum(expected), rel=1e-6
    )


@pytest.mark.long
def test_a_models_own_code_runs_only_on_request(job, llama, tmp_path):
    folder, trace = shutil.copytree(llama, tmp_path / "custom"), tmp_path / "ran"
    (folder / "custom.py").write_text(
        "import pathlib\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        f"pathlib.Path({str(trace)!r}).touch()\n"
        "class Config(LlamaConfig):\n    model_type = 'custom'\n"
        "class Custom(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = '{"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Custom"}'
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(
        config.replace('"llama"', f'"custom", "auto_map": {classes}')
    )

    with pytest.raises(ray_eval.EvaluationError, match="trust_remote_code"):
        ray_eval.run(job | {"models": [folder]})
    assert not trace.exists()
    result = ray_eval.run(job | {"models": [{"source": folder, "trust_remote_code": True}]})
    assert trace.exists()
    assert result["nll"][0] == pytest.approx(
        sum(reference.evaluate(llama, "sliding", TEXTS, tiny.LIMIT))
    )


@pytest.mark.parametrize(
    ("records", "change", "message"),
    [
        (["", ""], {}, r"no text to score \(records: 2 empty"),
        (["", ""], {"protocols": ["hf"]}, "no text to score"),
        (["short"], {"protocols": ["gptq"]}, "nothing to score at a context of 32"),
        (["fine", {"body": "b"}], {}, "line 2: there is no field 'text'"),
    ],
)
def test_bad_input_is_refused_before_any_worker_starts(
    job, forbid_workers, records, change, message
):
    forbid_workers()
    write_jsonl(job["corpora"][0], records)
    with pytest.raises(ray_eval.InputError, match=message):
        ray_eval.run(job | change)


def test_the_wrong_tokenizer_is_refused(job, llama, forbid_workers):
    forbid_workers()
    with pytest.raises(ray_eval.InputError, match="knows 258 tokens, but its tokenizer gives"):
        ray_eval.run(job | {"models": [{"source": llama, "tokenizer": "openai-community/gpt2"}]})


@pytest.mark.usefixtures("quick_engine")
def test_the_wrong_tokenizer_stops_no_other_model(job, llama):
    wrong = {"source": llama, "tokenizer": "openai-community/gpt2", "name": "wrong"}
    with pytest.raises(ray_eval.EvaluationError, match=r"^wrong on .* knows 258 tokens") as raised:
        ray_eval.run(job | {"models": [wrong, {"source": llama, "name": "right"}]})
    assert raised.value.results["model"].to_list() == ["right"]


def test_more_gpus_than_this_machine_has_are_refused_at_once(job, llama):
    wide = {"source": llama, "engine_options": {"tensor_parallel_size": 64}}
    with pytest.raises(ray_eval.InputError, match=r"needs a node with \d+ GPU"):
        ray_eval.run(job | {"models": [wide], "engine": "vllm", "device": "gpu"})


def test_texts_in_memory_and_a_sample_of_many_pieces(job, monkeypatch, quick_engine):
    texts = [letters(length) for length in range(1, 30)]
    frame = pl.DataFrame({"Text": texts, "image": [{"bytes": b"\xff"}] * len(texts)})
    keys = {"sample": 5, "exclude_ids": [20, 28]}
    drawn = texts_of(write_jsonl(job["corpora"][0], texts), **keys)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 400)
    results = ray_eval.run(job | {"corpora": [texts, frame, {"source": frame, **keys}]})
    assert results["bytes"].to_list() == [435, 435, sum(map(len, drawn))]
    assert results["nll"][0] == results["nll"][1]
    assert results["documents_excluded"].to_list() == [0, 0, 2]


def test_chats_need_a_template_and_are_scored_again_when_it_changes(job, tmp_path, quick_engine):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "bc "}]
    write_jsonl(job["corpora"][0], [{"messages": messages}])
    model = shutil.copytree(job["models"][0], tmp_path / "model")
    with pytest.raises(ray_eval.InputError, match="has no chat template"):
        ray_eval.run(job | {"models": model})
    for content, scored in ("m.content", 3), ("m.content | trim", 2):
        template = "{% for m in messages %}<{{ " + content + " }}>{% endfor %}"
        (model / "chat_template.jinja").write_text(template)
        assert ray_eval.run(job | {"models": model})["bytes"].to_list() == [scored]


@pytest.mark.usefixtures("quick_engine")
def test_a_name_in_a_warning_is_no_markup(job, llama, gpt2):
    name = "<img src=x> [a](b) @all"
    ray_eval.run(job | {"models": [{"source": source, "name": name} for source in (llama, gpt2)]})
    page = MarkdownIt().enable("table").render((job["out"] / "summary.md").read_text())
    assert "are called &lt;img src=x&gt; [a](b) @all" in page
    assert not re.search("<(img|a )", page)
