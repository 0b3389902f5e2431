"""Plain torch modules through the whole product, and the values that can be had by hand."""

import math
import runpy
import shutil
import subprocess
import sys

import polars as pl
import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import ray_eval
from tests.conftest import REPOSITORY
from tests.support.by_hand import Table, always
from tests.support.corpora import texts_of


def scored(job, text, **named):
    given = [
        {"name": n, **(m if isinstance(m, dict) else {"factory": m})} for n, m in named.items()
    ]
    rows = ray_eval.run(
        job | {"models": given, "corpora": [[text]], "confidence": True, "workers": 1}
    )
    return {row["model"]: row for row in rows.to_dicts()}


def test_the_values_by_hand(job):
    rare = math.exp(-5)
    found = scored(
        job,
        "abcb" * 50,
        uniform=always([1 / 7] * 7, "abcdefg"),
        best_bigram=lambda: (Table([[0, 1, 0], [0.5, 0, 0.5], [0, 1, 0]]), ["a", "b", "c"]),
        peaked=always([0.7, 0.1, 0.1, 0.1], {"b": 0, "a": 1, "c": 2, "d": 3}),
    )
    assert found["uniform"]["ppl"] == pytest.approx(7) == found["uniform"]["vocabulary"]
    assert found["uniform"]["best_temperature"] is None
    bigram = found["best_bigram"]
    assert (bigram["tokens"], bigram["bytes"]) == (199, 199)
    assert bigram["bpc"] == pytest.approx(0.49749, abs=5e-6)
    assert 1.96 * bigram["nll_se_iid"] / math.log(2) == pytest.approx(0.06964, abs=5e-6)
    assert bigram["ppl"] == pytest.approx(2 ** (99 / 199))  # which tends to √2
    assert found["peaked"]["entropy_ppl"] == pytest.approx(2.56113, abs=5e-6)
    assert found["peaked"]["top1_accuracy"] == pytest.approx(100 / 199)
    # The best temperature gives b its share of the text: 7^(1/T) = 3 × 100/99.
    best = math.log(7) / math.log(300 / 99)
    assert found["peaked"]["best_temperature"] == pytest.approx(best, rel=1e-3)

    found = scored(
        job,
        "ab" * 500 + "a",
        certain=lambda: (Table([[0, 1], [1, 0]]), "ab"),
        two_targets=lambda: (Table([[0.3, 0.7], [0.5, 0.5]]), "ab"),
        spread=lambda: (Table([[0, 1], [rare, 1 - rare]]), "ab"),
    )
    assert (found["certain"]["ppl"], found["certain"]["entropy_ppl"]) == (1, 1)
    assert found["two_targets"]["ppl"] == pytest.approx(1.690, abs=5e-4)
    # Losses of 0 and 5 have a σ of 2.5, before the N − 1 of the sample variance.
    assert found["spread"]["tokens_needed_iid"] == round(240_100 * 1000 / 999)


def test_the_values_by_hand_under_unlike_tokenizers(job, tmp_path):
    def spending(nats, *pieces):
        """A model that spends so much on each token, all of which are among the pieces."""
        ids = {piece: number for number, piece in enumerate(["<s>", *pieces])}
        backend = Tokenizer(models.WordPiece(ids, unk_token="<s>", continuing_subword_prefix=""))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
        tokenizer.save_pretrained(folder := tmp_path / "-".join(pieces))
        row = [1 - len(pieces) * math.exp(-nats), *[math.exp(-nats)] * len(pieces)]
        return {"factory": lambda: Table([row] * len(ids)), "tokenizer": folder}

    split = {f"in_{n}": spending(12 / n, "a" * (20 // n)) for n in (2, 4, 20)}
    found = scored(job, "a" * 20, **split)
    assert [row["ppl"] for row in found.values()] == pytest.approx([403, 20.1, 1.82], rel=2e-3)
    assert [row["bpb"] for row in found.values()] == pytest.approx([0.866] * 3, abs=5e-4)
    found = scored(job, "aaaa" * 3 + "bbbbb" * 2, mixed=spending(3, "aaaa", "bbbbb"))
    assert found["mixed"]["bpc"] == pytest.approx(0.98366, abs=5e-6)


@pytest.mark.long
def test_the_example_learns_and_a_second_run_loads_nothing(tmp_path, monkeypatch):
    folder = shutil.copytree(
        REPOSITORY / "jobs/characters", tmp_path / "example", ignore=lambda *_: ["work"]
    )
    script = (folder / "train.py").read_text().replace("(0, 10, 30, 100, 300, 600)", "(0, 10, 30)")
    (folder / "train.py").write_text(script)
    subprocess.run([sys.executable, folder / "train.py"], check=True)
    job = (folder / "job.yaml").read_text().replace("sample: 14", "sample: 2")
    (folder / "job.yaml").write_text(job)
    monkeypatch.chdir(tmp_path)

    results = ray_eval.run(folder / "job.yaml")
    assert results["step"].to_list() == [30, 30, 10, 10, 0, 0]
    assert set(results["series"]) == {"work/step-*.pt"}
    model, alphabet = runpy.run_path(folder / "char_model.py")["load"](folder / "work/step-30.pt")
    for _, rows in results.group_by("corpus"):
        last, middle, first = rows["ppl"]
        assert last < middle < first == pytest.approx(len(alphabet), rel=0.1)

    text = texts_of(folder / "work/held-out.jsonl")[0]
    ids = torch.tensor([alphabet.index(character) for character in text])
    expected, done = 0, 1
    with torch.no_grad():
        for end in [*range(64, len(ids), 32), len(ids)]:
            window = ids[max(end - 64, 0) : end]
            losses = torch.nn.functional.cross_entropy(
                model(window[None, :-1])[0], window[1:], reduction="none"
            )
            expected, done = expected + losses[done - end :].sum().item(), end
    documents = ray_eval.open().documents.filter(evaluation_id=results["evaluation_id"][1])
    assert documents.collect()["nll"][0] == pytest.approx(expected, rel=1e-5)

    monkeypatch.delattr("ray_eval.engines.torch.module.describe")
    assert ray_eval.run(folder / "job.yaml").equals(results)


def test_a_gate_on_modules_and_text_that_their_table_lacks(job):
    job |= {"corpora": [["abba" * n for n in range(1, 10)]], "protocols": {"context": 16}}
    gate = {"reference": {"name": "p", "factory": always([0.5, 0.5], "ab")}}
    (row,) = ray_eval.gate(job | {"models": always([0.8, 0.2], "ab"), "gate": gate}).to_dicts()
    assert row["kld"] == pytest.approx(math.log(0.5) - (math.log(0.8) + math.log(0.2)) / 2)

    corpus = pl.DataFrame({"id": ["x"], "text": ["abé"]})
    with pytest.raises(ray_eval.InputError, match=r"document 'x': 'é' \(U\+00E9\)"):
        ray_eval.run(job | {"models": always([0.5, 0.5], "ab"), "corpora": [corpus]})


def test_a_module_runs_in_the_recorded_dtype_and_with_the_table_that_it_has_now(job, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import pathlib, torch\n"
        "def load(file):\n"
        "    model = torch.nn.Sequential(torch.nn.Embedding(2, 1), torch.nn.Linear(1, 2))\n"
        "    for weight, values in zip(model.parameters(), ([[1], [1]], [[2**-9], [0]], [1, 0])):\n"
        "        weight.data = torch.tensor(values, dtype=torch.bfloat16)\n"
        "    return model, pathlib.Path(__file__).with_name('table').read_text()"
    )
    (tmp_path / "weights").write_text("none")
    (tmp_path / "table").write_text("ab")
    model = {"source": tmp_path / "weights", "factory": "mine:load", "code": tmp_path}
    job |= {"models": model, "corpora": [["aaaa"]], "workers": 1}
    logit = 1 + 2**-9  # which bfloat16 would round to 1
    assert ray_eval.run(job)["ppl"][0] == pytest.approx(1 + math.exp(-logit))

    (tmp_path / "table").write_text("ba")
    job["out"] = tmp_path / "another store"
    with pytest.raises(ray_eval.EvaluationError, match="another model or table"):
        ray_eval.run(job)
    assert ray_eval.run(job, rescore=True)["ppl"][0] == pytest.approx(1 + math.exp(logit))
