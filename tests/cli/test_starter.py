import json

import jsonschema
import pytest
import yaml
from typer.testing import CliRunner

from ray_eval.cli.main import app
from ray_eval.spec.job_file import read_job
from tests.conftest import REPOSITORY

SCHEMA = json.loads((REPOSITORY / "jobs/job.schema.json").read_bytes())


def test_init_writes_a_job_and_the_published_schema_and_overwrites_no_job(tmp_path):
    file = tmp_path / "job.yaml"
    assert CliRunner().invoke(app, ["init", str(file)]).exit_code == 0
    assert read_job(file).corpora[0].name == "wikitext-2"
    assert json.loads((tmp_path / "job.schema.json").read_bytes()) == SCHEMA

    file.write_text("mine")
    assert CliRunner().invoke(app, ["init", str(file)]).exit_code == 2
    assert file.read_text() == "mine"


def test_the_schema_takes_the_shipped_jobs():
    for file in *REPOSITORY.glob("jobs/**/*.yaml"), REPOSITORY / "ray_eval/cli/starter.yaml":
        jsonschema.validate(yaml.safe_load(file.read_bytes()), SCHEMA)
    jsonschema.validate({"models": "m", "corpora": {"source": "c"}, "gate": "r"}, SCHEMA)


@pytest.mark.parametrize(
    "change",
    [{"modles": "m"}, {"protocols": "lmeval"}, {"corpora": [{"source": "c", "sample": 0}]}],
)
def test_the_schema_refuses_mistakes(change):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"models": "m", "corpora": "c"} | change, SCHEMA)
