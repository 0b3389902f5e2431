import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import psutil
import pytest
import yaml
from packaging.requirements import Requirement

import ray_eval
from ray_eval.executors.ray import session
from ray_eval.spec.job_file import make_job
from tests.conftest import REPOSITORY
from tests.support import nodes
from tests.support.corpora import write_jsonl
from tests.support.processes import wait_until

INFRA = REPOSITORY / "infra"
JOB, RAY_JOB = yaml.safe_load_all((INFRA / "rayjob.yaml").read_text())


def strict(schema):
    """Kubernetes drops unknown keys in silence, and its schemas allow them."""
    if not isinstance(schema, dict):
        return schema
    made = {key: strict(value) for key, value in schema.items()}
    return made | (
        {"additionalProperties": False}
        if made.get("type") == "object" and "properties" in made
        else {}
    )


def test_the_ray_job_fits_kuberays_schema(reference_corpora):
    schema = strict(
        json.loads((reference_corpora / "kuberay-1.7.0-rayjob.schema.json").read_text())
    )
    jsonschema.validate(RAY_JOB, schema)
    with pytest.raises(jsonschema.ValidationError, match="secretReff"):
        jsonschema.validate(
            json.loads(json.dumps(RAY_JOB).replace("secretRef", "secretReff")), schema
        )


def test_the_ray_job_holds_a_sound_job():
    job = make_job(yaml.safe_load(JOB["data"]["job.yaml"]))
    assert job.workers <= RAY_JOB["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["maxReplicas"]


def test_the_ray_job_has_room_for_its_cache_and_keeps_its_head_off_spot_nodes():
    cluster = RAY_JOB["spec"]["rayClusterSpec"]
    head = cluster["headGroupSpec"]["template"]["spec"]
    worker = cluster["workerGroupSpecs"][0]["template"]["spec"]
    disk = worker["containers"][0]["resources"]["requests"]["ephemeral-storage"]
    job = make_job(yaml.safe_load(JOB["data"]["job.yaml"]))
    assert int(disk.removesuffix("G")) > job.checkpoint_cache_gb
    ((label, spot),) = worker["nodeSelector"].items()
    rule = head["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    off_spot = {"key": label, "operator": "NotIn", "values": [spot]}
    assert rule["nodeSelectorTerms"] == [{"matchExpressions": [off_spot]}]


@pytest.mark.parametrize(
    ("last", "starts"),
    [("", True), (":Complete", True), (":Failed", True), (":Running", False), (":", False)],
)
def test_the_cron_job_starts_a_night_only_after_the_last(tmp_path, last, starts):
    *_, cron = yaml.safe_load_all((INFRA / "cronjob.yaml").read_text())
    (container,) = cron["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    name = RAY_JOB["metadata"]["name"]
    answer = f'if [ "$1 $3" = "get {name}" ]; then echo {last and name + last}; else echo "$1"; fi'
    (tmp_path / "kubectl").write_text(f"#!/bin/sh\n{answer}")
    (tmp_path / "kubectl").chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    printed = subprocess.check_output(container["command"] + container["args"], env=path, text=True)
    assert (printed.split() == ["delete", "apply"]) == starts


def test_the_pins_agree_with_the_package_and_the_manifest():
    lines = (INFRA / "versions.txt").read_text().splitlines()
    pins = {Requirement(line).name: line.partition("==")[2] for line in lines if line[0] != "#"}
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    ranges = {r.name: r.specifier for r in map(Requirement, project["dependencies"])}
    assert all(version in ranges[name] for name, version in pins.items())
    assert RAY_JOB["spec"]["rayClusterSpec"]["rayVersion"] == pins["ray"]
    assert project["version"] == ray_eval.__version__
    assert json.dumps(RAY_JOB).count(f"ray-eval:{project['version']}") == 2


@pytest.mark.long
def test_the_slurm_script_with_stand_ins_for_slurms_commands(tmp_path, llama):
    # The head is real. A second node cannot start on loopback, so its command is only noted.
    srun = 'case "$*" in *--head*) ;; *) echo "srun $*"; exit ;; esac\n'
    srun += 'while [ "$1" != ray ]; do shift; done; exec "$@"'
    stand_ins = {"scontrol": "echo 127.0.0.1; echo second", "srun": srun}
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    flags = [
        "--model",
        llama,
        "--corpus",
        write_jsonl(tmp_path / "c.jsonl", ["abc"]),
        "--engine",
        "torch",
    ]
    slurm = {
        "SLURM_JOB_NODELIST": "n[1-2]",
        "SLURM_JOB_ID": str(nodes.free_port() - 20_000),  # the script takes its port from it
        "SLURM_CPUS_ON_NODE": "1",
    }
    slurm["PATH"] = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"

    with session.quiet_settings() as quiet, (tmp_path / "log").open("w") as log:
        line = ["bash", INFRA / "slurm.sbatch", *flags]
        script = psutil.Popen(
            line, cwd=tmp_path, env=os.environ | quiet | slurm, stdout=log, stderr=subprocess.STDOUT
        )
        try:
            wait_until(lambda: script.poll() is not None, seconds=400)
        finally:
            nodes.end(script)
    printed = (tmp_path / "log").read_text()
    assert script.returncode == 0, printed
    assert re.search(r"--nodelist=second .* ray start --block .*--address=127.0.0.1:\d+", printed)
    assert ray_eval.open(tmp_path / "ray-eval-out").results.collect()["tokens"].to_list() == [3]
