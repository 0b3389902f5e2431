"""No stale result is reused."""

import sys

import pytest

import ray_eval
from ray_eval.core import fingerprints
from ray_eval.steps.scorer import Scorer
from ray_eval.store.forgetting import forget
from ray_eval.store.opening import open_store
from tests.pipeline.conftest import TEXTS
from tests.support import reference, runs, tiny

CONVERTER = """
import pathlib, shutil, sys
chosen = pathlib.Path("cfg.yaml").read_text() or pathlib.Path("unnamed").read_text()
shutil.copytree(pathlib.Path(sys.argv[-2], chosen), sys.argv[-1], dirs_exist_ok=True)
"""


def test_a_conversion_follows_the_files_that_it_names_and_a_rescoring_any(job, tmp_path):
    def score(**how):
        return ray_eval.run(job, **how)["nll"][0]

    folders = [tiny.save(tmp_path / "raw" / name, "llama", seed=ord(name)) for name in "ab"]
    a, b = (pytest.approx(sum(reference.evaluate(f, "sliding", TEXTS, 32))) for f in folders)
    (tmp_path / "conv.py").write_text(CONVERTER)
    command = f"{sys.executable} conv.py --config=cfg.yaml {{source}} {{target}}"
    job["models"] = {"source": tmp_path / "raw", "convert": command, "code": tmp_path}
    for name, expected in ("a", a), ("b", b):
        (tmp_path / "cfg.yaml").write_text(name)
        assert score() == expected
    (tmp_path / "cfg.yaml").write_text("")
    (tmp_path / "unnamed").write_text("a")
    assert score() == a
    (tmp_path / "unnamed").write_text("b")
    assert (score(), score(rescore=True)) == (a, b)


@pytest.mark.parametrize("way", ["gate", "gate after forget", "run"])
def test_a_rescored_reference_keeps_no_head_or_state_of_its_old_weights(job, tmp_path, way):
    def gate(candidate, **how):
        return ray_eval.gate(job | {"gate": {"reference": model}, "models": candidate}, **how)

    a, b = (tiny.save(tmp_path / "raw" / name, "llama", seed=ord(name)) for name in "ab")
    (tmp_path / "conv.py").write_text(CONVERTER)
    (tmp_path / "cfg.yaml").write_text("")
    command = f"{sys.executable} conv.py {{source}} {{target}}"
    model = {"source": tmp_path / "raw", "convert": command, "code": tmp_path}
    (tmp_path / "unnamed").write_text("a")
    gate({"source": b if way != "run" else a, "name": "first"}, rescore=True)

    (tmp_path / "unnamed").write_text("b")
    if way == "gate after forget":
        forget(open_store(str(job["out"]), writes=True), "first", dry_run=False)
    if way == "run":
        ray_eval.run(job | {"models": model}, rescore=True)
    row = gate(b, rescore=way != "run").row(0, named=True)
    assert row["kld"] == pytest.approx(0, abs=1e-6)
    assert row["reference_ppl"] == pytest.approx(row["ppl"])


def test_a_rescoring_trusts_no_remembered_hash_tokenizer_or_token(job, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprints, "SETTLING_SECONDS", -1)

    def written():
        kinds = "cache/ray-eval/**/*", "out/cache/tokenized/*/*", "out/cache/baselines/*/*"
        files = (file for kind in kinds for file in tmp_path.glob(kind) if file.is_file())
        return {file: file.stat().st_mtime_ns for file in files}

    ray_eval.run(job := job | {"baselines": True})
    before = written()
    assert {"hashes", "tokenizers"} <= {file.parent.name for file in before}
    ray_eval.run(job, rescore=True)
    assert written().keys() == before.keys()
    assert not written().items() & before.items()


def test_a_gate_leaves_the_shards_of_an_interrupted_rescoring(job, llama, monkeypatch, capsys):
    def score_two(scorer, *arguments):
        if len(scored) == 2:
            raise KeyboardInterrupt
        scored.append(score(scorer, *arguments))

    score, scored = Scorer.score, []
    with runs.using():
        ray_eval.run(job)
        with monkeypatch.context() as patch:
            patch.setattr(Scorer, "score", score_two)
            with pytest.raises(KeyboardInterrupt):
                ray_eval.run(job, rescore=True)
        ray_eval.gate(job | {"gate": llama})
        capsys.readouterr()
        ray_eval.run(job, rescore=True)
    assert "Resuming after" in capsys.readouterr().err
