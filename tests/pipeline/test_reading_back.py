"""The docs' recipes and the report, on a store that has some of everything."""

import random
import re

import polars as pl
import pytest
import torch

import ray_eval
from tests.conftest import REPOSITORY, needs_chromium
from tests.support import browser
from tests.support.corpora import write_jsonl
from tests.support.pages import cut_off, written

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
    section = (REPOSITORY / "docs/querying.md").read_text().partition("## Ten queries")[2]
    recipes = re.search("```python\n(.*?)```", section, re.S)[1]
    printed = []
    exec(recipes, {"print": printed.append})
    assert [len(frame) > 0 for frame in printed] == [True] * 10
    assert (set(printed[1]["step"]), set(printed[9]["model"].str.slice(-4))) == ({2}, {"3.pt"})


@needs_chromium
def test_the_report_in_a_dark_browser(folder):
    file = written(out := folder / "ray-eval-out")
    rows = ray_eval.open(out).results.filter(context=8).sort("step").collect().to_dicts()
    with browser.chromium(is_dark=True) as page:
        page.open(file)
        sections = ["failures", "regressions", "gates", "earlier", "leaderboard", "training"]
        assert page.each("section", "one.id") == sections
        assert "step-3.pt" in page.text("#regressions")
        assert "step-4.pt" in page.text("#failures")
        assert f"{rows[1]['bpb']:.4f}" in page.rows("#leaderboard")[0]
        assert [row[-1] for row in page.rows("#gates-1")] == ["≤ 1.0200", "≤ 0.05", "≥ 50.00%"]
        colours = "['backgroundColor', 'color'].map((name) => getComputedStyle(one)[name])"
        ((paper, ink),) = page.each("body", colours)
        assert max(map(int, re.findall(r"\d+", paper))) < 40 < 200 < int(ink[4:7])

        page.open(file, view="details")
        charted = ["positions", "histogram", "sweeps", "temperatures"]
        sections = ["domains", *charted, "compressors", "overlaps", "documents"]
        assert page.each("section", "one.id") == sections
        assert all(page.each(f"#{section} canvas", "one.width")[0] > 300 for section in charted)
        assert MARKUP[1:].replace(" ", "␣") in page.each(".passage .text")[0]

        ids = [row["evaluation_id"] for row in rows]
        for view in "summary", "models", "model", "compare", "details":
            page.open(file, 320, view=view, result=ids[0], a=ids[0], b=ids[1])
            assert MARKUP[:-17] in page.text("main")
            assert (page.each("img"), cut_off(page)) == ([], [])
            assert [url.partition("#")[0] for url in page.requests] == [file.as_uri()]


@needs_chromium
def test_the_summary_is_read_without_scripts(folder):
    with browser.chromium(has_scripts=False) as page:
        page.goto(written(folder / "ray-eval-out").as_uri())
        assert page.text(".finding").startswith("1 model regressed and 1 model could not be")
        assert "step-2.pt is best" in page.text("#leaderboard")
        for section in "regressions", "gates", "failures", "leaderboard", "domains":
            assert MARKUP[:-17] in page.text(f"#{section}")
        assert page.each("nav", "one.checkVisibility()") == [False]
