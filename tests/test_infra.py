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
    assert job.watch.fail_on_regression
    assert RAY_JOB["spec"]["backoffLimit"] > 0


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


def with_mocks(folder, **commands):
    """Returns an environment in which these commands are these shell scripts."""
    for name, body in commands.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


KUBECTL = """
case $1 in
    get) head -n 1 states; sed -i 1d states ;;
    apply) cat > applied; echo apply >> calls ;;
    *) echo "$1" >> calls ;;
esac
"""


@pytest.mark.parametrize(
    ("states", "starts", "status"),
    [
        (["", "night-2:", "night-2:Retrying", "night-2:Complete"], True, 0),
        (["night-1:Running", "night-1:Failed", "night-2:Complete"], True, 0),
        (["night-1:Complete", "night-2:Running", "night-2:Failed"], True, 3),
        ([":", "night-2:Running", ""], True, 3),  # someone deleted it
        (["night-2:Running", "night-2:Complete"], False, 0),  # its first pod was evicted
        (["night-2:Failed"], False, 3),
    ],
)
def test_the_cron_job_starts_each_night_once_and_ends_as_that_does(
    tmp_path, states, starts, status
):
    *_, cron = yaml.safe_load_all((INFRA / "cronjob.yaml").read_text())
    (container,) = cron["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    script = container["args"][0].replace("/manifests", str(INFRA))
    (tmp_path / "states").write_text("".join(f"{state}\n" for state in states))
    (tmp_path / "calls").touch()
    environment = with_mocks(tmp_path, kubectl=KUBECTL, sleep="") | {"NIGHT": "night-2"}
    ended = subprocess.run([*container["command"], script], env=environment, cwd=tmp_path)
    assert (ended.returncode, (tmp_path / "states").read_text()) == (status, "")
    assert (tmp_path / "calls").read_text().split() == (["delete", "apply"] if starts else [])
    if starts:
        _, applied = yaml.safe_load_all((tmp_path / "applied").read_text())
        assert applied["spec"]["entrypoint"].endswith(" --launch-id night-2")


@pytest.mark.parametrize(
    ("status", "restarts", "requeues"),
    [(0, 0, False), (1, 0, True), (137, 1, True), (1, 2, False), (3, 0, False), (143, 0, False)],
)
def test_the_slurm_script_requeues_a_crash_and_no_verdict(tmp_path, status, restarts, requeues):
    mocks = {"ray": "", "srun": "", "ray-eval": f'echo "$*"; exit {status}'}
    mocks["scontrol"] = 'if [ "$1" = show ]; then echo node; else echo "$*"; fi'
    slurm = {"SLURM_JOB_NODELIST": "node", "SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "1"}
    slurm |= {"SLURM_CLUSTER_NAME": "c", "SLURM_RESTART_COUNT": str(restarts)}
    line = ["bash", INFRA / "slurm.sbatch", "job.yaml"]
    environment = with_mocks(tmp_path, **mocks) | slurm
    ended = subprocess.run(line, env=environment, capture_output=True, text=True)
    assert ended.returncode == status
    assert "--fail-on-regression --launch-id slurm-c-7" in ended.stdout
    assert ("requeue 7" in ended.stdout) == requeues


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
