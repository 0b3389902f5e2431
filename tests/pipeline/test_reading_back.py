"""The docs' recipes and the report, on a store that has some of everything."""

import random
import re

import polars as pl
import pytest
import torch
from typer.testing import CliRunner

import ray_eval
from ray_eval.cli.main import app
from tests.conftest import REPOSITORY, needs_chromium
from tests.support import browser
from tests.support.corpora import write_jsonl

MARKUP = '<img src=x onerror="alert(1)"></script>$x^$'
FACTORY = """
import torch

def load(file):
    saved = torch.load(file)
    return torch.nn.Embedding.from_pretrained(saved["logits"]), saved["characters"]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("everything"), random.Random(0)
    records = [
        {
            "id": f"{MARKUP}{n}",
            "domain": (MARKUP, "b")[n % 2],
            "text": MARKUP + "".join(draw.choices("a ", k=200)),
        }
        for n in range(20)
    ]
    characters = "".join(sorted(set("a " + MARKUP)))
    (folder / "bigrams.py").write_text(FACTORY)
    for step, liking in (1, 1), (2, 4), (3, 9):
        logits = torch.tensor([[liking * (c in "a ") for c in characters]] * len(characters))
        torch.save({"logits": logits.float(), "characters": characters}, folder / f"step-{step}.pt")
    (folder / "step-4.pt").write_text("not a checkpoint")

    own = {"factory": "bigrams:load", "code": folder}
    corpus = {"source": write_jsonl(folder / "c.jsonl", records), "domain_field": "domain"}
    job = {
        "corpora": corpus,
        "protocols": {"context": 8},
        "workers": 1,
        "out": folder / "ray-eval-out",
    }
    p, q = (
        own | {"source": folder / f"step-{n}.pt", "name": f"{MARKUP[:-17]}/step-{n}.pt"}
        for n in (2, 3)
    )
    ray_eval.gate(job | {"models": q, "gate": {"reference": p, "min_top1_agreement": 0.5}})
    job |= {
        "models": own | {"source": folder / "step-*.pt", "name": MARKUP[:-17], "tags": [MARKUP]}
    }
    job |= {
        "protocols": {"context": [8, 16]},
        "keep_tokens": True,
        "confidence": True,
        "baselines": True,
    }
    with pytest.raises(ray_eval.EvaluationError, match=r"step-4\.pt: its factory failed"):
        ray_eval.run(job)
    ray_eval.overlap(corpus, pl.DataFrame(records[:1]), out=job["out"])
    return folder


def test_each_recipe_finds_rows(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (recipes,) = re.findall(
        "```python\n(.*?)```", (REPOSITORY / "docs/querying.md").read_text(), re.S
    )
    printed = []
    exec(recipes, {"print": printed.append})
    assert [len(frame) > 0 for frame in printed] == [True] * 10
    assert (set(printed[1]["step"]), set(printed[9]["model"].str.slice(-4))) == ({2}, {"3.pt"})


@needs_chromium
def test_the_report_in_a_browser(folder):
    out = folder / "ray-eval-out"
    assert (
        CliRunner().invoke(app, ["report", "--out", str(out)], catch_exceptions=False).exit_code
        == 0
    )
    with browser.opened(out / "report.html") as page:
        assert page.eval_on_selector_all("section", "all => all.map(one => one.id)") == [
            *(
                "regressions",
                "failures",
                "leaderboard",
                "gates",
                "training",
                "domains",
                "positions",
            ),
            *(
                "histogram",
                "sweeps",
                "temperatures",
                "compressors",
                "overlaps",
                "documents",
                "records",
            ),
        ]
        for section in "training", "positions", "histogram", "sweeps", "temperatures":
            line = page.locator(f"#{section} svg path[clip-path][style*='stroke-width: 1.6']").first
            assert line.bounding_box()["width"] > 100
        assert "step-3.pt" in page.inner_text("#regressions")
        assert "step-4.pt" in page.inner_text("#failures")
        best = ray_eval.open(out).results.filter(step=2).collect()["bpb"][0]
        assert f"{best:.4f}" in page.locator("#leaderboard tbody tr").first.inner_text()
        for limit in "limit ≤ 1.02", "limit ≤ 0.05", "limit ≥ 0.5", "no limit":
            assert limit in page.inner_text("#gates")
        assert MARKUP in page.inner_text("#domains")
        assert MARKUP[1:] in page.locator(".passage").first.inner_text()
        assert page.locator("img, script").count() == 0
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        assert (page.complaints, page.requests) == ([], [(out / "report.html").as_uri()])
