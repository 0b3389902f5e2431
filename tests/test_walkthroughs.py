"""Runs the commands of docs/walkthroughs.md, and looks for each line of output that it quotes."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.conftest import REPOSITORY

NUMBER = re.compile(r"(?<![\w/-])[-+]?\d+(?:\.\d+)?(?:e-\d+)?")


def commands_under(heading):
    """Each command, with the lines that are quoted after it."""
    page = (REPOSITORY / "docs/walkthroughs.md").read_text()
    section = page.split(f"## {heading}\n")[1].split("\n## ")[0]
    session = "".join(re.findall(r"```console\n(.*?)```", section, re.S)).replace("\\\n", "")
    for entry in re.split(r"^\$ ", session, flags=re.M)[1:]:
        command, *quoted = entry.splitlines()
        yield command, [line for line in quoted if line.strip("…─ ")]


def reads_as(printed, quoted, tolerance):
    numbers = [[float(n) for n in NUMBER.findall(line)] for line in (printed, quoted)]
    words = [NUMBER.sub("#", line).split() for line in (printed, quoted)]
    # llama.cpp's KLD depends on the processor's kernels.
    klds = {float(n) for n in re.findall(r"\b0\.\d{4,}\b", quoted)} if "cache" in quoted else ()
    expected = [pytest.approx(n, rel=0.1 if n in klds else tolerance) for n in numbers[1]]
    return words[0] == words[1] and numbers[0] == expected


@pytest.fixture
def _ends_its_servers(tmp_path):
    yield
    for file in tmp_path.glob("*.pid"):
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(file.read_text()))
            if process.name() == "llama-server":
                process.kill()


@pytest.mark.long
@pytest.mark.usefixtures("_ends_its_servers")
@pytest.mark.parametrize(
    ("heading", "tolerance"),
    [
        ("Choose between two models", 0.01),
        ("Watch a training run", 0.2),  # its text comes with Python, and differs by version
        ("Decide between recipes", 0.2),
        ("Gate a quantized model", 0.01),
        ("Upgrade a server", 0.5),  # its tokens are drawn at random
    ],
)
def test_a_walkthrough_prints_what_it_quotes(heading, tolerance, tmp_path):
    shutil.copytree(REPOSITORY / "jobs", tmp_path / "jobs", ignore=shutil.ignore_patterns("work"))
    programs = Path(sys.executable).parent, os.environ["PATH"], REPOSITORY / ".tools/llama.cpp/bin"
    path = os.pathsep.join(map(str, programs))
    env, folder = os.environ | {"PATH": path, "COLUMNS": "100"}, tmp_path
    commands = list(commands_under(heading))
    assert any(quoted for _, quoted in commands)
    for command, quoted in commands:
        if command.startswith("cd "):
            folder /= command.removeprefix("cd ")
            continue
        ran = subprocess.run(
            command, shell=True, cwd=folder, env=env, capture_output=True, text=True
        )
        assert ran.returncode == 0, ran.stderr
        rest = iter(ran.stdout.splitlines())
        for line in quoted:
            assert any(reads_as(one, line, tolerance) for one in rest), f"{line}\n\n{ran.stdout}"
