"""Gates through the command and the library."""

import json
import re
import shutil
from types import SimpleNamespace
from xml.etree import ElementTree

import polars as pl
import pytest
from markdown_it import MarkdownIt
from scipy import stats
from typer.testing import CliRunner

import ray_eval
from ray_eval.cli.main import app
from ray_eval.corpus import shards
from ray_eval.pipeline.dry_run import dry_run
from ray_eval.steps import workloads
from ray_eval.store.schemas import OF_EVERY_COMPARISON
from tests.conftest import needs_vllm
from tests.support import tiny, two_models
from tests.support.corpora import letters, write_jsonl
from tests.support.two_models import check_means, nudged

TEXTS = [letters(length) for length in range(60, 90)]
HOSTILE = "<img src=x> | @all [a](b) `c` \x1b[2J\n# h"
NUDGES = {"close": 0.002, "twin": -0.002, "far": 0.1}


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    """Three candidates and the noise floor, scored once."""
    folder, tokenizer = tmp_path_factory.mktemp("gate"), tiny.byte_tokenizer("eos")
    models = {"base": tiny.model("llama")}
    models |= {name: nudged(tiny.model("llama"), by, seed=3) for name, by in NUDGES.items()}
    for name, model in models.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    records = [{"text": t, "kind": ("a", HOSTILE)[n % 2]} for n, t in enumerate(TEXTS)]
    flags = ["--corpus", write_jsonl(folder / "c.jsonl", records), "--domain-field", "kind"]
    flags += ["--engine", "torch", "--device", "cpu", "--workers", 1, "--out", folder / "out"]

    def command(name, candidates, *more):
        chosen = "--reference", folder / "base", "--candidate", *(folder / c for c in candidates)
        return CliRunner().invoke(app, [name, *map(str, [*chosen, *flags, *more])])

    def expected(name):
        return two_models.token_rows(models["base"], models[name], TEXTS, tokenizer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "MAX_SHARD_TOKENS", 1000)
        planned = json.loads(command("plan", NUDGES, "--json").stdout)
        ended = command("gate", ["far", "close", "twin"], "--noise-floor", "--json")
        yield SimpleNamespace(**locals())


@pytest.fixture
def no_workers(monkeypatch):
    monkeypatch.setattr(workloads, "load_engine", None)


def test_candidates_are_measured_ranked_and_judged(gated):
    assert gated.ended.exit_code == 3, gated.ended.stderr
    *candidates, floor = json.loads(gated.ended.stdout)
    for row in candidates:
        name = row["candidate"].rpartition("/")[2]
        check_means(row, gated.expected(name))
        assert row["size"] == (gated.folder / name / "model.safetensors").stat().st_size
    by_document = [
        gated.expected(name).group_by("document").mean().sort("document")["kld"]
        for name in ("close", "twin")
    ]
    assert stats.ttest_rel(*by_document).pvalue > 0.5
    assert [(row["rank"], row["tied_with"], row["verdict"]) for row in candidates] == [
        (1, [2], "pass"),
        (2, [1], "pass"),
        (3, [], "fail"),
    ]
    assert [floor[n] for n in ("is_noise_floor", "verdict", "ppl_ratio")] == [True, None, 1]
    assert floor["kld"] < 1e-6

    out = gated.folder / "out"
    names = "comparisons", *OF_EVERY_COMPARISON
    tables = {name: pl.read_parquet(f"{out}/{name}/**/*.parquet") for name in names}
    assert all(table["comparison_id"].n_unique() == 4 for table in tables.values())
    assert not list((out / "shards").rglob("*.parquet"))
    paired = ray_eval.compare(floor["reference"], candidates[2]["candidate"], out).row(
        0, named=True
    )
    assert paired["ppl_ratio_high"] == pytest.approx(candidates[2]["ppl_ratio_high"], rel=1e-5)


def test_plan_tells_what_the_reference_will_store(gated):
    files = (gated.folder / "out/cache/references").rglob("*")
    stored = sum(f.stat().st_size for f in files if f.is_file() and f.suffix != ".parquet")
    assert [row["bytes_to_store"] for row in gated.planned] == [
        pytest.approx(stored, rel=1e-3),
        0,
        0,
        0,
    ]


@pytest.mark.usefixtures("no_workers")
def test_other_limits_give_other_verdicts_without_scoring(gated):
    kld = gated.expected("close")["kld"].mean()
    assert gated.command("gate", ["close"]).exit_code == 0
    assert gated.command("gate", ["close"], "--max-kld", kld / 2).exit_code == 3
    assert gated.command("gate", ["close"], "--min-top1-agreement", 0.9999).exit_code == 3
    unsure = gated.command("gate", ["close"], "--max-kld", kld * 1.01)
    assert unsure.exit_code == 4
    assert re.search(r"about [\d,]+ more tokens overall", " ".join(unsure.stdout.split()))
    assert max(map(len, unsure.stdout.splitlines())) <= 100


@pytest.mark.usefixtures("no_workers")
def test_markdown_and_junit_keep_text_as_text(gated, tmp_path):
    files = "--markdown", tmp_path / "new/s.md", "--junit", tmp_path / "j.xml"
    assert gated.command("gate", ["close", "far"], "--each-domain", *files).exit_code == 3
    summary = (tmp_path / "new/s.md").read_text()
    assert re.match(r"\*\*The smallest candidate that passes is ` \S+close `", summary)
    assert "Verdict: fail" in summary
    page = MarkdownIt().enable("table").render(summary)
    assert "<code>&lt;img src=x&gt; | @all [a](b) `c` \\x1b[2J\\n# h</code></td>" in page
    assert not re.search("<(img|a|h1)", page)
    close, far = ElementTree.parse(tmp_path / "j.xml").iter("testcase")
    assert close.find("failure") is None
    assert "<img src=x>" in far.find("failure").get("message")


@pytest.mark.usefixtures("no_workers")
def test_a_job_file_with_a_gate(gated):
    file = gated.folder / "job.yaml"
    job = "gate: {reference: base, domains: {%s: {max_kld: 1e-9}}}\nmodels: [close]\nout: out\n"
    job += "corpora: [{source: c.jsonl, domain_field: kind}]\nengine: torch\ndevice: cpu"
    file.write_text(job % "a")
    assert ray_eval.gate(file).select("candidate", "verdict").rows() == [("close", "fail")]
    assert CliRunner().invoke(app, ["run", str(file)]).exit_code == 3
    file.write_text(job % "aa")
    with pytest.raises(ray_eval.InputError, match=r"'aa', which has no text\. Did you mean 'a'"):
        ray_eval.gate(file)


def test_a_later_candidate_needs_no_reference_and_a_broken_one_fails_alone(gated, tmp_path):
    broken = shutil.copytree(gated.folder / "far", gated.folder / "broken")
    (broken / "tokenizer.json").write_text("{")
    states = {f: f.stat().st_mtime_ns for f in (gated.folder / "out").rglob("*.states")}
    more = "--candidate-dtype", "bfloat16", "--json", "--junit", tmp_path / "j.xml"
    ended = gated.command("gate", ["base", "broken"], *more)
    (row,) = json.loads(ended.stdout)
    assert (ended.exit_code, row["dtype"], row["reference_dtype"]) == (1, "bfloat16", "float32")
    assert 1e-6 < row["kld"] < 0.01
    assert states == {f: f.stat().st_mtime_ns for f in (gated.folder / "out").rglob("*.states")}
    (error,) = ElementTree.parse(tmp_path / "j.xml").iter("error")
    assert "tokenizer did not load" in error.get("message")


@pytest.mark.usefixtures("no_workers")
@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        (tiny.byte_fallback_tokenizer, "vocabularies differ by more than padding"),
        (lambda: tiny.byte_tokenizer("has-bos"), "differ in the token that they put in front"),
    ],
)
def test_candidates_that_read_otherwise_are_refused(job, tmp_path, tokenizer, message):
    other = tiny.save(tmp_path / "other", "llama", tokenizer(), vocab_size=300)
    with pytest.raises(ray_eval.InputError, match=message):
        ray_eval.gate(job | {"gate": other})


@needs_vllm
@pytest.mark.long
def test_vllm_that_hides_its_states_is_refused(job, llama):
    hidden = {"source": llama, "engine": "vllm", "engine_options": {"enforce_eager": False}}
    with pytest.raises(ray_eval.InputError, match="needs the model's hidden states"):
        dry_run(ray_eval.Job(**job | {"gate": {"reference": hidden}}))


@pytest.mark.usefixtures("no_workers")
def test_a_mistyped_domain_is_refused_before_any_scoring(job, llama):
    corpus = {"source": job["corpora"][0], "domain_from": "file"}
    gate = {"reference": llama, "domains": {"corpsu": {"max_kld": 1}}}
    with pytest.raises(ray_eval.InputError, match="Did you mean 'corpus'"):
        ray_eval.gate(job | {"corpora": corpus, "gate": gate})
