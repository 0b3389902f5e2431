"""A gate that tries GGUF files with several types of KV cache, on the real llama.cpp."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import gguf
import pytest
from typer.testing import CliRunner

import ray_eval
from ray_eval.analysis.gate import weight_size
from ray_eval.cli.main import app
from ray_eval.core.errors import EvaluationError
from ray_eval.pipeline.dry_run import dry_run
from ray_eval.report.page.alerts import gates_section, last_verdicts
from ray_eval.report.page.parts import Case
from ray_eval.report.stored.gate_runs import choice_of, gate_runs
from ray_eval.report.stored.selection import Selection
from ray_eval.spec.job_file import make_job
from ray_eval.store.opening import open_store
from tests.support import gguf_models
from tests.support.corpora import letters, write_jsonl
from tests.support.finding import find_fleet
from tests.support.two_models import nudged

TYPES = {"f16": 2, "q4_0": 18 / 32}  # the bytes for a value
CONTEXT = 32


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    (folder / "quants").mkdir()
    original = gguf_models.write(gguf_models.model(), folder / "quants/F32.gguf")
    for kind in "Q4_0", "Q8_0":
        gguf_models.quantized(original, kind)
    for name, architecture, kind in ("vision", "clip", "model"), ("Q_0", "llama", "imatrix"):
        writer = gguf.GGUFWriter(folder / f"quants/{name}.gguf", architecture)
        writer.add_type(kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
    write_jsonl(folder / "c.jsonl", [letters(length) for length in range(60, 90)])
    return folder


def gate(folder, *flags, command="gate"):
    common = "--reference", folder / "quants/F32.gguf", "--corpus", folder / "c.jsonl"
    where = "--executor", "local", "--threads", 1, "--out", folder / "out"
    return CliRunner().invoke(app, [command, *map(str, [*common, *flags, *where])])


def job_of(folder, models, **keys):
    gate = {"reference": folder / "quants/F32.gguf", "cache_types": list(TYPES)}
    job = {"models": models, "gate": gate, "corpora": folder / "c.jsonl", "executor": "local"}
    return job | {"threads": 1, "out": folder / "out"} | keys


def test_it_names_the_smallest_file_and_cache_that_pass(folder, tmp_path):
    flags = "--candidate", folder / "quants/Q*_0.gguf", "--cache-type", *TYPES, "F16"
    rows = json.loads(gate(folder, *flags, "--json").stdout)
    rows = {row["candidate"].removeprefix(f"{folder}/quants/"): row for row in rows}
    assert len(rows) == 4
    for kind in "Q4_0", "Q8_0":
        for cache, size in TYPES.items():
            row = rows[f"{kind}.gguf + {cache} cache"]
            assert row["size"] == (folder / f"quants/{kind}.gguf").stat().st_size
            assert row["cache_size"] == 2 * 2 * 64 * CONTEXT * size
            assert row["reference_cache_size"] == 2 * 2 * 64 * CONTEXT * 2
            assert row["notes"] == []
            assert row["full_context_share"] == 1
    best, coarse = (rows[f"Q8_0.gguf + {cache} cache"] for cache in TYPES)
    assert coarse["kld_low"] > best["kld_high"]

    limits = "--max-kld", (best["kld_high"] + coarse["kld_low"]) / 2, "--max-ppl-ratio", 9
    files = "--markdown", tmp_path / "gate.md", "--junit", tmp_path / "gate.xml"
    ended = gate(folder, *flags, *limits, *files)
    assert ended.exit_code == 3
    answer = "".join(f"The smallest candidate that passes is {best['candidate']}.".split())
    assert "".join(ended.stdout.split()).startswith(answer)
    assert "Verdict: fail" in ended.stdout
    assert len(ended.stdout.splitlines()) <= 24
    for file in tmp_path / "gate.md", folder / "out/summary.md":
        assert answer in "".join(file.read_text().replace("`", "").split())
    shown = CliRunner().invoke(app, ["show", "--out", str(folder / "out")]).stdout
    for heading in "KLD by the tokens of context", "Size in KB against KLD":
        table = shown.partition(heading)[2].partition("\n\n")[0]
        assert all(name.replace(".gguf", "") in table for name in rows)
    cases = ElementTree.parse(tmp_path / "gate.xml").iter("testcase")
    assert {case.get("name") for case in cases} == {row["candidate"] for row in rows.values()}

    coarsest = rows["Q4_0.gguf + f16 cache"]
    assert coarsest["kld_low"] > coarse["kld_high"]
    limits = "--max-kld", (coarse["kld_high"] + coarsest["kld_low"]) / 2, "--max-ppl-ratio", 9
    of_two = "".join(gate(folder, *flags, *limits).stdout.split())
    assert f"thatpassesis{coarse['candidate'].replace(' ', '')}." in of_two

    tables = ray_eval.open(folder / "out")
    assert set(tables.results.collect()["series"]) == {None}
    assert tables.changes.collect().is_empty()


@pytest.mark.long
def test_a_candidate_that_fails_to_load_leaves_the_others_their_verdicts(folder, tmp_path):
    shutil.copy(folder / "quants/Q8_0.gguf", tmp_path)
    small = gguf_models.model(num_hidden_layers=1)
    lacking = gguf_models.write(small, tmp_path / "whole.gguf", {"block_count": 2})
    gguf_models.quantized(lacking, "Q4_0")
    flags = "--candidate", tmp_path / "Q*.gguf", "--cache-type", "f16", "--max-ppl-ratio", 9
    ended = gate(folder, *flags)
    assert ended.exit_code == 1
    assert "Verdict: none" in ended.stdout
    answer = "".join(ended.stdout.partition("─")[0].split())
    assert f"passesis{tmp_path}/Q8_0.gguf+f16cache." in answer
    assert "Q4_0.gguf+f16cachemaybeasmallerchoice,butcouldnotbescored." in answer


@pytest.mark.long
def test_only_a_side_on_torch_is_said_to_be_dequantized(folder):
    file = folder / "quants/Q8_0.gguf"
    models = [{"source": file, "name": name, "engine": name} for name in ("torch", "llama-cpp")]
    rows = ray_eval.gate(job_of(folder, models))
    noted = {row["candidate"] for row in rows.to_dicts() if "dequantized" in str(row["notes"])}
    assert len(rows) == 3
    assert noted == {"torch"}
    (compared,) = ray_eval.compare("llama-cpp + f16 cache", "torch", folder / "out")["notes"]
    assert "dequantized on torch" in compared[0]


def on_the_page(out):
    """Its verdicts, and the candidates that its charts name as the smallest to pass."""
    selection = Selection(open_store(str(out)))
    verdicts = {Path(one.candidate).name: one.verdict for one in last_verdicts(selection)}
    findings = filter(None, (choice_of(gate, selection) for gate in gate_runs(selection)))
    return verdicts, [one.statement for one in findings]


def test_the_page_follows_a_file_that_is_replaced_and_put_back(folder, tmp_path):
    good, file = folder / "quants/Q8_0.gguf", tmp_path / "m.gguf"
    bad = gguf_models.write(nudged(gguf_models.model(), 1.0), tmp_path / "bad.gguf")

    def after(weights, *cache_types):
        shutil.copy(weights, file)
        job = job_of(folder, file, out=tmp_path / "out")
        job["gate"] |= {"cache_types": cache_types, "max_ppl_ratio": None}
        ray_eval.gate(job)
        return on_the_page(tmp_path / "out")

    assert after(bad) == ({"m.gguf": "fail"}, [])
    assert after(good) == ({"m.gguf": "pass"}, [])
    assert after(bad) == ({"m.gguf": "fail"}, [])
    for _ in range(2):  # the second time, nothing is scored or listed anew
        (finding,) = after(good, "f16", "q8_0")[1]
        assert f"passes is {file} + q8_0 cache." in finding
        assert after(bad)[1] == []

    assert marks_in(tmp_path / "out") == [("fail", ""), *[("pass", "earlier weights")] * 2]


def marks_in(out):
    selection = Selection(open_store(str(out)))
    parts = gates_section(last_verdicts(selection), [], selection).parts
    findings = [one.finding for one in parts if isinstance(one, Case)]
    return [(one.verdict, one.subject.note) for one in findings]


def test_the_page_marks_a_pass_whose_file_or_reference_was_replaced(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(folder / "quants/F32.gguf", "reference.gguf")

    def judge(file, *cache_types):
        limits = {"cache_types": cache_types, "max_ppl_ratio": None}
        gate = {"reference": "reference.gguf", **limits}
        ray_eval.gate(job_of(folder, file, gate=gate, out="out"))

    def pass_it():
        shutil.copy(folder / "quants/Q8_0.gguf", "m.gguf")
        judge("m.gguf", "f16", "q8_0")
        assert len(on_the_page("out")[1]) == 1
        assert marks_in("out")[-2:] == [("pass", "")] * 2

    def assert_marked(mark):
        assert on_the_page("out")[1] == []
        assert marks_in("out")[-2:] == [("pass", mark)] * 2

    for spelling in "./m.gguf", tmp_path / "m.gguf":
        pass_it()
        gguf_models.write(nudged(gguf_models.model(), 1.0), tmp_path / "m.gguf")
        judge(spelling)
        assert_marked("earlier weights")

    pass_it()
    gguf_models.write(nudged(gguf_models.model(), math.nan), tmp_path / "m.gguf")
    with pytest.raises(EvaluationError):
        judge("m.gguf")
    assert_marked("earlier weights")

    pass_it()
    gguf_models.write(nudged(gguf_models.model(), 1.0), tmp_path / "reference.gguf")
    judge(folder / "quants/Q4_0.gguf")
    assert_marked("earlier reference")


def test_the_page_drops_an_answer_from_a_sample_that_the_whole_corpus_overturns(folder, tmp_path):
    job = job_of(folder, folder / "quants/Q8_0.gguf", out=tmp_path)
    job["gate"] |= {"max_ppl_ratio": None}
    ray_eval.gate(job | {"corpora": {"source": job["corpora"], "sample": 20}})
    (answer,) = on_the_page(tmp_path)[1]
    assert answer.startswith("The smallest candidate that passes")
    job["gate"] |= {"max_kld": 1e-9}
    ray_eval.gate(job)
    assert on_the_page(tmp_path)[1] == ["No candidate passes."]


def test_a_folder_of_files_and_a_list_with_commas_get_their_cures(folder):
    ended = gate(folder, "--candidate", folder / "quants")
    assert f"allas'{folder}/quants/*.gguf'." in "".join(ended.stderr.split())
    ended = gate(folder, "--candidate", folder / "quants/Q8_0.gguf", "--cache-type", "f16,q8_0")
    assert "Put spaces between them." in " ".join(ended.stderr.split())


def test_the_page_names_the_unscored_candidates_that_may_be_smaller(folder, tmp_path):
    """A quantized cache needs heads whose width is a multiple of 32."""
    narrow = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}
    file = gguf_models.write(gguf_models.model(**narrow), tmp_path / "m.gguf")
    unfit = {"source": file, "engine_options": {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}}
    wider = gguf_models.model(**narrow, intermediate_size=1024)
    larger = gguf_models.write(wider, tmp_path / "larger.gguf", {"block_count": 3})
    job = job_of(folder, [file, unfit, larger], out=tmp_path / "out", gate={"reference": file})
    with pytest.raises(EvaluationError):
        ray_eval.gate(job)
    (finding,) = on_the_page(tmp_path / "out")[1]
    assert finding.endswith(
        f"of {CONTEXT}. {file} (candidate 2) may be a smaller choice, but could not be scored."
    )


def test_a_candidate_has_one_number_at_every_context(folder, tmp_path):
    protocols = [{"name": "sliding", "context": context} for context in (16, CONTEXT)]
    job = job_of(folder, folder / "quants/Q8_0.gguf", protocols=protocols, out=tmp_path)
    rows = ray_eval.gate(job).sort("candidate", "context")
    assert rows["candidate_number"].to_list() == [1, 1, 2, 2]


def test_results_of_two_builds_are_noted_until_they_are_scored_again(folder, tmp_path):
    job = job_of(folder, folder / "quants/Q8_0.gguf", out=tmp_path)
    job["gate"]["cache_types"] = ["f16"]
    (key,) = ray_eval.gate(job)["comparison_id"]
    store = open_store(str(tmp_path), writes=True)
    stored = store.comparison(key)

    def notes_after(old, new):
        assert old in stored.method
        store.write_comparison(replace(stored, method=stored.method.replace(old, new)).to_row())
        return ray_eval.gate(job)["notes"].item().to_list()

    assert notes_after("n_ubatch 512", "n_ubatch 16") == []
    (note,) = notes_after(" for CPU", " for BLAS and CPU")
    assert "different builds" in note
    assert ray_eval.gate(job, rescore=True)["notes"].item().to_list() == []


def test_a_kld_goes_by_its_own_build_and_not_by_that_of_a_stored_result(folder, tmp_path):
    file = folder / "quants/Q8_0.gguf"
    job = job_of(folder, file, out=tmp_path)
    job["gate"]["cache_types"] = []
    (key,) = ray_eval.run({name: job[name] for name in job.keys() - {"gate"}})["evaluation_id"]
    store = open_store(str(tmp_path), writes=True)
    stored = store.result(key)
    store.write_result(replace(stored, method="an earlier build").to_row())
    (row,) = ray_eval.gate(job).to_dicts()
    assert (row["evaluation_id"], row["method"], row["notes"]) == (key, stored.method, [])


def test_weights_that_are_quantized_at_load_have_no_size(folder, llama):
    models = [llama, {"source": llama, "name": "fp8", "engine_options": {"quantization": "fp8"}}]
    job = make_job({"models": models, "corpora": folder / "c.jsonl"})
    sizes = [weight_size(one) for one in find_fleet(job).checkpoints]
    assert sizes == [(Path(llama) / "model.safetensors").stat().st_size, None]


def test_only_gguf_files_on_llama_cpp_without_a_cache_type_are_multiplied(folder, llama):
    file = folder / "quants/Q8_0.gguf"
    models = [
        {"source": folder / "quants/*.gguf", "name": "q"},
        {"source": file, "name": "own", "engine_options": {"cache_type_k": "q8_0"}},
        {"source": file, "name": "dequantized", "engine": "torch"},
        {"source": file, "name": "run/step-5.gguf"},
        {"source": llama, "name": "folder"},
    ]
    reference, *candidates = find_fleet(make_job(job_of(folder, models))).checkpoints
    assert reference.given.engine_options == {}
    files = "q/F32.gguf", "q/Q4_0.gguf", "q/Q8_0.gguf", "run/step-5.gguf"
    expected = {
        f"{name} + {cache} cache": {"cache_type_k": cache, "cache_type_v": cache}
        for name in files
        for cache in TYPES
    }
    expected |= {"own": {"cache_type_k": "q8_0"}, "dequantized": {}, "folder": {}}
    assert {one.name: one.given.engine_options for one in candidates} == expected
    series = {one.given.series for one in candidates} - {None}
    assert series == {f"run/step-*.gguf + {cache} cache" for cache in TYPES}


def test_the_parts_of_a_split_file_are_one_candidate(folder, tmp_path):
    gguf_models.write(gguf_models.model(), tmp_path / "m.gguf", split_max_tensors=12)
    parts = sorted(tmp_path.glob("m-*.gguf"))
    assert len(parts) == 2
    _, *candidates = find_fleet(make_job(job_of(folder, parts))).checkpoints
    assert [one.name for one in candidates] == [f"{parts[0]} + {cache} cache" for cache in TYPES]


def test_a_plan_counts_a_file_at_its_size(folder):
    file = folder / "quants/Q4_0.gguf"
    memory = {row["model"]: row["memory_bytes"] for row in dry_run(make_job(job_of(folder, file)))}
    for cache, size in TYPES.items():
        expected = file.stat().st_size + 2 * 2 * 64 * CONTEXT * size
        assert memory[f"{file} + {cache} cache"] == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cache-type", "f16", "q8"], "There is no cache type 'q8'. Did you mean"),
        (["--cache-type", "f16", "--engine", "torch"], "no candidate is one. Remove --cache-type"),
    ],
)
def test_a_cache_type_that_cannot_be_used_is_refused(folder, flags, message):
    ended = gate(folder, "--candidate", folder / "quants/Q8_0.gguf", *flags, command="plan")
    assert ended.exit_code == 2
    assert message in ended.stderr
