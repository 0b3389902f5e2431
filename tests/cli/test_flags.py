"""The flags that are made from the job's keys."""

import re

import pytest
import typer
from typer.testing import CliRunner

from ray_eval import Job
from ray_eval.cli import flags
from ray_eval.cli.main import app
from tests.conftest import REPOSITORY


def job_of(line):
    jobs = []
    own_app = typer.Typer()
    own_app.command(cls=flags.Command)(
        flags.takes_job(with_gate=True)(lambda job: jobs.append(job))
    )
    ended = CliRunner().invoke(own_app, line.split(), catch_exceptions=False)
    assert ended.exit_code == 0, ended.output
    return jobs[0]


def test_each_flag_reaches_its_key():
    job = job_of(
        "--reference r --candidate a b --candidate-dtype float16 --tokenizer t --base x "
        "--corpus c --exclude-ids ids.txt --skip-broken --precision 0.1 --context 8 --context 16 "
        "--stride 4 --patience 0 --track wandb --max-kld 0.5 --noise-floor --min-change 0"
    )
    candidate = {"dtype": "float16", "tokenizer": "t", "base": "x"}
    assert job == Job(
        models=[candidate | {"source": "a"}, candidate | {"source": "b"}],
        gate={"reference": {"source": "r", "tokenizer": "t"}, "max_kld": 0.5, "noise_floor": True},
        corpora={"source": "c", "exclude_ids": "ids.txt", "skip_broken": True, "precision": 0.1},
        protocols={"context": [8, 16], "stride": 4},
        watch={"min_change": 0},
        patience=0,
        track="wandb",
    )


def test_no_flag_undoes_what_the_file_says(tmp_path):
    file = tmp_path / "job.yaml"
    file.write_text("models: m\ncorpora: {source: c, seed: 3}\nkeep_tokens: true\ntrack: wandb")
    job = job_of(f"{file} --temperature 0.3")
    assert (job.keep_tokens, job.track, job.corpora[0].seed) == (True, ("wandb",), 3)
    assert job.temperatures == (0.3,)
    assert job_of(f"{file} --seed 0").corpora[0].seed == 0


@pytest.fixture
def longer_job(monkeypatch):
    class LongerJob(Job):
        top_k: int | None = None

    def forget_flags():
        flags._schemas.cache_clear()
        flags._flags_of.cache_clear()

    job_of("--model m --corpus c")  # so that every module is imported with the real class
    for module in "job", "job_file":
        monkeypatch.setattr(f"ray_eval.spec.{module}.Job", LongerJob)
    forget_flags()
    yield
    forget_flags()


def test_a_new_key_has_a_flag_at_once(longer_job):
    assert job_of("--model m --corpus c --top-k 5").top_k == 5


def test_no_two_keys_share_a_flag():
    keys = [key for section in flags._PANELS for key in flags._flags_of(section)]
    assert len(keys) == len(set(keys))


def test_the_manual_shows_only_flags_that_exist():
    commands = typer.main.get_command(app).commands
    pages = [REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")]
    text = "\n".join(page.read_text() for page in pages).replace("\\\n", " ")
    lines = re.findall(rf"ray-eval ({'|'.join(commands)}) ([^`|#\n]*)", text)
    assert len(lines) > 20
    for name, line in lines:
        known = {flag for param in commands[name].params for flag in param.opts} | {"--help"}
        assert set(re.findall(r"(?<!\S)--[\w-]+", line)) <= known, line
