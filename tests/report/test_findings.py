"""The terminal, Markdown, the webhook and the page say the same."""

import html
import json
import re

import pytest
from markdown_it import MarkdownIt

import ray_eval
from tests.support import tiny
from tests.support.corpora import letters, write_jsonl
from tests.support.pages import said, written

TEXTS = [letters(60 + n) for n in range(12)]
GOOD, BAD = "*good*", "<b>@bad|`"


def words(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", markup)).split())


@pytest.fixture
def run(tmp_path, webhook):
    """Runs a job on a good model and a bad one, and returns what each medium then says."""
    for name, sharpness in ("good", 0.5), ("bad", 0.9):
        model = tiny.model("llama")  # a random model does the worse, the surer it is of itself
        model.lm_head.weight.data *= sharpness
        model.save_pretrained(tmp_path / name)
        tiny.byte_tokenizer("eos").save_pretrained(tmp_path / name)
    write_jsonl(tmp_path / "c.jsonl", TEXTS)

    def run(**keys):
        job = {"corpora": "c.jsonl", "engine": "torch", "workers": 1}
        job |= {"watch": {"webhook_env": "HOOK"}} | keys
        (tmp_path / "job.yaml").write_text(json.dumps(job))
        out = tmp_path / "out"
        terminal = said(out, "run", tmp_path / "job.yaml")
        markdown = MarkdownIt().enable("table").render((out / "summary.md").read_text())
        assert not re.search("<(b|em)>", markdown)
        return {
            "terminal": terminal,
            "markdown": words(markdown),
            "webhook": html.unescape(webhook.posts[-1]["text"]),
            "page": words(written(out).read_text()),
        }

    return run


def silent_on(media, *phrases):
    return [
        (name, phrase) for name, text in media.items() for phrase in phrases if phrase not in text
    ]


def test_all_four_give_the_same_leaderboard_and_regression(run, tmp_path):
    steps = [("good", GOOD, 1), ("bad", BAD, 2)]
    media = run(models=[{"source": s, "name": n, "series": "s", "step": k} for s, n, k in steps])
    (paired,) = ray_eval.compare(GOOD, BAD, tmp_path / "out").to_dicts()
    rises = [f"{paired[f'ppl_ratio{end}'] - 1:.1%}" for end in ("", "_low", "_high")]
    regression = "Perplexity rose by {} ({} to {}) overall".format(*rises)
    opening = f"{BAD} on c.jsonl. {regression}, against {GOOD} (the one before)."
    assert silent_on(media, "1 model regressed.", opening) == []

    media = run(models=[{"source": source, "name": name} for source, name, _ in steps])
    leaderboard = (
        f"On c.jsonl, {GOOD} is best, with {paired['reference_bpb']:.4f} bits per byte: "
        f"{paired['bpb_delta']:.4f} lower than {BAD} (95% paired interval "
        f"{paired['bpb_delta_low']:.4f} to {paired['bpb_delta_high']:.4f}). That is beyond chance."
    )
    assert silent_on(media, leaderboard) == []


def test_all_four_give_the_same_verdict(run, tmp_path):
    gate = {"reference": {"source": "good", "name": GOOD}, "max_kld": 100}
    media = run(models={"source": "bad", "name": BAD}, gate=gate)
    (row,) = ray_eval.open(tmp_path / "out").comparisons.collect().to_dicts()
    verdict = (
        f"The ppl ratio overall, {row['ppl_ratio']:.4f} ({row['ppl_ratio_low']:.4f} – "
        f"{row['ppl_ratio_high']:.4f}), lies wholly outside its limit of ≤ 1.0200."
    )
    assert (
        silent_on(media, verdict, f"{BAD} fails against {GOOD} on c.jsonl.", f"{row['kld']:.4g}")
        == []
    )
