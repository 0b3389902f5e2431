"""A model is known by all the code that makes it, and one without files is never reused."""

import importlib
import math
import shutil
import sys

import pytest
import torch

import ray_eval
from ray_eval import Model
from ray_eval.models.scripts import ScriptFinder
from tests.support import reference, runs, tiny
from tests.support.corpora import letters
from tests.support.finding import find_checkpoint

LOCAL = {"engine": "torch", "device": "cpu", "executor": "local", "threads": 1}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("python x.py", {"x.py": "import a", "a.py": "def f():\n import b", "b.py": "import a"}),
        ("python t/x.py", {"t/x.py": "from a import f", "t/a.py": "f = 1"}),
        ("python x.py", {"x.py": "from p import a", "p/a.py": "from . import b", "p/b.py": "1"}),
        ("python -m p.q.x", {"p/q/x.py": "from ..a import f", "p/a.py": "1", "p/__init__.py": "1"}),
        ("python -m p", {"p/__main__.py": "import a", "a.py": "1"}),
        ("python -c|import a", {"a.py": "1"}),
        (
            "sh t/x.sh",
            {"t/x.sh": 'python "$(dirname $0)/x.py"', "t/x.py": "import a", "t/a.py": "1"},
        ),
        ("./convert", {"convert": "#!/usr/bin/env python3\nimport a", "a.py": "1"}),
        ("env PYTHONPATH=src python x.py", {"x.py": "import a", "src/a.py": "1"}),
        ("python x.py", {"x.py": "sys.path.append('lib')\nimport a", "lib/a.py": "1"}),
        ("python t/x.py", {"t/x.py": "import_module(f'load_{kind}')", "t/load_a.py": "1"}),
        ("python t/x.py", {"t/x.py": "open(f'{here}/names.json')", "t/names.json": "{}"}),
        ("python x.py --words=words.txt", {"x.py": "1", "words.txt": "a"}),
        ("python x.py", {"x.py": "open('log.txt', 'a'), Path('log.txt').write_text('')"}),
        ("sh x.sh", {"x.sh": "python x.py >> log.txt", "x.py": "1"}),
        ("python x.py --log log.txt --catalog a.txt", {"x.py": "1", "a.txt": "1"}),
        ("python x.py --log_file=log.txt", {"x.py": "1"}),
        ("python t/x.py", {"t/x.py": "here / 'conf' / 'a.json'", "t/conf/a.json": "{}"}),
        ("python t/x.py", {"t/x.py": "join(here, '..', 'c', 'd', 'a.gin')", "c/d/a.gin": "1"}),
        ("python x.py", {"x.py": "B = 'p'", "p/config.json": "{}", "p/model.safetensors": "1"}),
        ("sh x.sh", {"x.sh": "BASE=p", "p/config.json": "{}", "p/m-00001-of-00002.bin": "1"}),
    ],
)
def test_a_command_leads_to_all_that_it_uses_and_to_nothing_else(tmp_path, command, files):
    unrelated = "unrelated.py", "p/unrelated.py", "p/step-9.pt", "job.yaml", "log.txt"
    write(tmp_path, dict.fromkeys(unrelated, "1"))
    write(tmp_path, files)
    words, *last = command.split("|")
    found = ScriptFinder().of_command((*words.split(), *last), tmp_path)
    assert {path for path, _ in found} == {str(tmp_path / name) for name in files}


@pytest.mark.parametrize("name", ["params.json", "model.gin", "scales.npy", "vocab.txt"])
def test_a_folder_that_the_command_names_counts_with_any_kind_of_settings(tmp_path, name):
    write(tmp_path, {f"conf/{name}": "1", "notes/today.txt": "1"})
    found = ScriptFinder().inputs_of(("x", "conf", "notes"), tmp_path, tmp_path / "run/step-1")
    assert [path for path, _ in found] == [str(tmp_path / "conf" / name)]


def test_an_editable_package_counts_and_a_library_does_not(tmp_path, monkeypatch):
    files = {"job/x.py": "import json, numpy, own_models.a", "src/own_models/a.py": "1"}
    write(tmp_path, files)
    monkeypatch.syspath_prepend(tmp_path / "src")
    found = ScriptFinder().of_command(("python", "x.py"), tmp_path / "job")
    assert [path for path, _ in found] == [str(tmp_path / name) for name in files]


def test_a_fix_in_a_file_that_the_converter_imports_gives_the_fixed_number(tmp_path):
    texts = [letters(20)]
    folders = {name: tiny.save(tmp_path / "raw" / name, "llama", seed=ord(name)) for name in "ab"}
    script = "import shutil, sys, choice\nsource = f'{sys.argv[1]}/{choice.NAME}'\n"
    write(tmp_path, {"x.py": script + "shutil.copytree(source, sys.argv[2], dirs_exist_ok=True)"})
    command = f"{sys.executable} -B x.py {{source}} {{target}}"
    model = {"source": tmp_path / "raw", "convert": command, "code": tmp_path}
    job = runs.job_in(tmp_path, texts, context=32) | {"models": model}
    for name, folder in folders.items():
        write(tmp_path, {"choice.py": f"NAME = {name!r}"})
        expected = sum(reference.evaluate(folder, "sliding", texts, 32))
        assert ray_eval.run(job)["nll"][0] == pytest.approx(expected)


def test_code_that_is_edited_while_it_converts_leaves_no_copy(tmp_path, llama):
    script = "import shutil, sys, a\nopen('a.py', 'w').write('2')\n"
    script += "shutil.copytree(sys.argv[1], sys.argv[2], dirs_exist_ok=True)"
    write(tmp_path, {"x.py": script, "a.py": "1"})
    command = f"{sys.executable} -B x.py {{source}} {{target}}"
    model = {"source": llama, "convert": command, "code": tmp_path}
    with pytest.raises(ray_eval.InputError, match=r"a\.py is not as it was"):
        ray_eval.run(runs.job_in(tmp_path, ["abc"]) | {"models": model})


def test_a_factory_is_known_by_the_settings_that_it_reads(tmp_path):
    code = "import pathlib, torch\ndef load(file):\n    model = torch.nn.Embedding(2, 2)\n"
    code += "    model.kind = pathlib.Path(__file__).with_name('model.yaml').read_text()\n"
    write(tmp_path, {"mine.py": code + "    return model, 'ab'", "weights": "none"})
    model = Model(source=tmp_path / "weights", factory="mine:load", code=tmp_path)
    fingerprints = []
    for settings in "causal", "windowed", "causal":
        write(tmp_path, {"model.yaml": settings})
        fingerprints.append(find_checkpoint(model).fingerprint)
    assert fingerprints[0] == fingerprints[2] != fingerprints[1]


def test_a_converter_is_known_by_a_folder_that_it_names_but_not_by_the_runs(tmp_path):
    texts = [letters(20)]
    script = "import shutil, sys\nshutil.copytree(sys.argv[1], sys.argv[2], dirs_exist_ok=True)"
    write(tmp_path, {"x.py": script, "run/step-1/raw": "1"})
    command = f"{sys.executable} x.py base {{target}} {{source}} --all=run --root . --log-dir logs"
    model = {"source": tmp_path / "run/step-1", "convert": command, "code": tmp_path}
    job = runs.job_in(tmp_path, texts, context=32) | {"models": model}
    for seed in 1, 2:
        shutil.rmtree(tmp_path / "base", ignore_errors=True)
        base = tiny.save(tmp_path / "base", "llama", seed=seed)
        rows = ray_eval.run(job)
        assert rows["nll"][0] == pytest.approx(sum(reference.evaluate(base, "sliding", texts, 32)))
    write(tmp_path, {"run/step-2.pt": "1", "notes.txt": "1", "logs/convert.txt": "1"})
    assert ray_eval.run(job)["evaluation_id"][0] == rows["evaluation_id"][0]


_ODDS_FACTORY = """
import torch
from odds_of import a

class Model(torch.nn.Module):
    def forward(self, ids):
        return torch.tensor([a.ODDS, 1.0]).log().expand(*ids.shape, 2)

def make():
    return Model(), "ab"
"""


@pytest.mark.parametrize("folder", ["job", "src", "job/added"])
def test_an_edit_to_a_module_that_this_process_has_imported_is_run(tmp_path, monkeypatch, folder):
    """The factory is beside the job or on Python's path, or adds the module's folder itself."""
    is_added = folder == "job/added"
    start = f"import sys\nsys.path.insert(0, '{tmp_path}/job/added')" if is_added else ""
    module = f"{folder if is_added else 'src'}/odds_of/a.py"
    factory = f"{'job' if is_added else folder}/odds_factory.py"
    write(tmp_path, {factory: start + _ODDS_FACTORY, module: "ODDS = 1"})
    model = {"factory": "odds_factory:make", "code": tmp_path / "job"}
    job = {"models": model, "corpora": [["a" * 11]], "out": tmp_path / "out", **LOCAL}
    monkeypatch.syspath_prepend(tmp_path / "src")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path / "job")
        imported = importlib.import_module("odds_factory")
    try:
        for odds in 3, 9:
            write(tmp_path, {module: f"ODDS = {odds}"})
            assert ray_eval.run(job)["ppl"][0] == pytest.approx(1 + 1 / odds)
        assert sys.modules["odds_of.a"] is imported.a
    finally:
        for name in "odds_factory", "odds_of", "odds_of.a":
            sys.modules.pop(name, None)


class SureUntil(torch.nn.Module):
    """Gives `a` a probability of 0.9 for so many positions, and then of 0.5."""

    def __init__(self, settings):
        super().__init__()
        self.settings = settings

    def forward(self, ids):
        is_sure = torch.arange(ids.shape[1]).expand(ids.shape) < self.settings["positions"]
        return torch.stack([is_sure * math.log(9), torch.zeros(ids.shape)], dim=2)


def test_modules_in_memory_that_differ_only_on_long_text_get_their_own_numbers(tmp_path):
    def nll(*positions):
        models = [
            {"factory": lambda n=n: (SureUntil({"positions": n}), "ab"), "name": f"sure-{n}"}
            for n in positions
        ]
        job = {"models": models, "corpora": [["a" * 501]], "out": tmp_path, **LOCAL}
        return ray_eval.run(job)["nll"].to_list()

    def expected(*positions):
        return pytest.approx([-n * math.log(0.9) - (500 - n) * math.log(0.5) for n in positions])

    assert nll(150, 300) == expected(150, 300)
    assert nll(400) == expected(400)


@pytest.mark.parametrize(
    "words",
    ["--log a.yaml", "--verbose-log a.py", "--log a.pt", "--no-log a.json", "--no-log conf"],
)
def test_an_input_after_a_switch_for_logging_counts(tmp_path, words):
    write(tmp_path, dict.fromkeys(["a.yaml", "a.py", "a.pt", "a.json", "conf/b.json"], "1"))
    command, finder = ("x", *words.split()), ScriptFinder()
    inputs = finder.inputs_of(command, tmp_path, tmp_path / "run/step-1")
    ((path, _),) = finder.of_command(command, tmp_path) + inputs
    assert path.startswith(str(tmp_path / command[-1]))
