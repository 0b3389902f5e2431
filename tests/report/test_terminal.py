import io
import json
import re

import pytest
from rich.console import Console

from ray_eval.core import progress
from ray_eval.report.drawing import print_blocks
from ray_eval.report.formats import number, percent
from ray_eval.report.results import results_report
from ray_eval.report.warnings import warnings_about
from ray_eval.store.records import Result
from tests.support import runs, sampled, tiny
from tests.support.corpora import letters
from tests.support.engines import Formula, scrambled_loss
from tests.support.pages import said

SCALES = {"best": 1.0, "other": 1.1}


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    tokenizer = tiny.byte_tokenizer("eos")
    names = {
        "model": "m",
        "corpus": "c",
        "protocol": "sliding",
        "context": 16,
        "engine": "torch",
        "dtype": "bfloat16",
    }

    def evaluate(texts):
        folder = tmp_path_factory.mktemp("run")
        return runs.evaluate(folder, texts, tokenizer, Formula(scrambled_loss))["result"] | names

    return evaluate


def test_long_names_and_huge_numbers_fit_100_columns_and_stay_text(evaluate, capsys):
    huge = {
        "tokens": 123_456_789_012,
        "ppl": 98765.43,
        "ppl_low": 87654.32,
        "ppl_high": 1e40,
        "word_ppl": 1e200,
    }
    name = "[bold]\x1b[2J" + "runs/a-long-name/" * 8
    result = Result.from_row(evaluate(["abc", "de"]) | huge | {"model": name})
    print_blocks(results_report([result], lambda *_: []))
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 100
    assert not re.search("runs/a-long-name(?!/)|(?<!runs/)(?<!\n)a-long-name", printed)
    assert "123,456,789,012" in printed
    assert "87654.32 – 1.00e+40" in printed
    assert "[bold]\\x1b[2J" in printed


@pytest.mark.parametrize(("long_ones", "warnings"), [(1, 1), (2, 0)])
def test_few_documents_that_fill_the_context_are_warned_of(evaluate, long_ones, warnings):
    texts = [letters(15)] * long_ones + [letters(14)] * (8 - long_ones)
    results = [Result.from_row(evaluate(texts))]
    assert len(warnings_about(results, asked={16})) == warnings
    assert warnings_about(results, asked=set()) == []


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_gives_the_rate_and_the_time_left(monkeypatch, is_terminal):
    now = [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    console = Console(
        file=io.StringIO(), force_terminal=is_terminal, force_interactive=is_terminal, width=100
    )
    with progress.Progress(console) as shown:
        shown.begin(10_000, done=1000)
        now[0] = 100  # loading is not part of the rate
        shown.start_clock()
        now[0] = 120
        shown.advance(3000)
        shown.workers(2, loading=0, waiting=0)
    printed = console.file.getvalue()
    assert "40% of 10,000 tokens · 150 tokens/s · 0:00:40 left · workers: 2 scoring" in printed
    assert ("━" in printed) == is_terminal


def test_a_run_leads_with_the_finding_and_one_table_and_show_has_the_rest(tmp_path):
    bench = sampled.Bench(tmp_path, sampled.records(40))
    best, other = bench.run("best"), bench.run("other", 1.1)
    job = bench.job("best") | {"models": [bench.job(*one)["models"] for one in SCALES.items()]}
    (tmp_path / "job.yaml").write_text(json.dumps(job, default=str))
    ran, shown = (said(bench.out, *words) for words in (["run", tmp_path / "job.yaml"], ["show"]))
    lead = f"{other['bpb'] - best['bpb']:.4f} lower than other (95% paired interval"
    assert ran.startswith(f"On c.jsonl, best is best, with {best['bpb']:.4f} bits per byte: {lead}")
    assert ran.partition("c.jsonl ·")[0] == shown.partition("c.jsonl ·")[0]
    assert [len(re.findall("─+", text)) for text in (ran, shown)] == [1, 2]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (number(9.58e-6, 4), "9.58e-06"),
        (number(-3e-7, 5, "+"), "-3.00e-07"),
        (number(0, 4), "0.0000"),
        (percent(0.9954), "99.54%"),
        (percent(0.999996), "99.9996%"),
        (percent(2e-6), "2.00e-04%"),
    ],
)
def test_no_figure_is_rounded_to_none_or_all(written, expected):
    assert written == expected
