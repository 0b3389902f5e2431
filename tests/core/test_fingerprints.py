"""What another release has remembered."""

import hashlib
import json

import polars as pl
import pytest

from ray_eval.core import fingerprints
from ray_eval.core.files import Location
from ray_eval.core.fingerprints import checksums, digest, remembered, sharing_memory
from ray_eval.models import cache as checkpoints
from ray_eval.models import readiness
from ray_eval.models.sources import Converted, FolderSource
from ray_eval.spec.job import Model
from ray_eval.store import cache
from ray_eval.store.opening import open_store


@pytest.fixture(autouse=True)
def _own_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprints, "SETTLING_SECONDS", -1)
    monkeypatch.setattr(fingerprints, "_shared", {})


@pytest.fixture
def become(monkeypatch):
    def become(name):
        for module in fingerprints, cache, checkpoints:
            monkeypatch.setattr(module, "release", lambda: name)

    return become


def test_no_answer_of_another_release_is_used(tmp_path, become):
    index = Location(str(tmp_path / "files.json"))
    store = open_store(str(tmp_path / "out"), writes=True)
    (tmp_path / "raw").write_text("raw")
    raw = FolderSource.of(Location(str(tmp_path)), {"raw": 3}, "raw")

    def answers(new):
        command = "sh", "-c", f"echo -n {new} > {{target}}/config.json"
        made = Converted(raw, command, str(tmp_path), "one fingerprint")
        with sharing_memory(index), checkpoints.CheckpointCache(1).hold(made) as (folder, _):
            table = cache.Cache(store, "baselines", "key").get(0, lambda: pl.DataFrame([new]))
            copy = (Location(folder) / "config.json").read().decode()
            return remembered("kind", "key", lambda: new), table.item(), copy

    become("1")
    assert answers("old") == answers("unused") == ("old",) * 3
    become("2")
    assert answers("new") == ("new",) * 3
    assert "old" not in json.loads(index.read()).values()


def test_a_hash_outlasts_an_upgrade_unless_it_is_no_hash(tmp_path, become, monkeypatch):
    def hashed():
        with sharing_memory(index):
            return checksums([file])

    index, file = (Location(str(tmp_path / name)) for name in ("files.json", "weights"))
    file.write(b"weights")
    expected = [hashlib.sha256(b"weights").hexdigest()]
    hashed()
    # A release that knew of no checksums took a memo's for a part of its text.
    spoilt = {name: f"{digest(text)}\n{text}" for name, text in fingerprints._shared.items()}
    index.write(json.dumps(spoilt | {"checksum": digest(spoilt)}).encode())
    assert hashed() == expected
    become("2")
    monkeypatch.setattr("hashlib.file_digest", None)
    assert hashed() == expected


def test_no_checkpoint_waits_on_a_remembered_answer(llama, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(readiness, "_is_short", lambda _: True)
        assert readiness.why_unfinished(Model(source=llama)) == "model.safetensors is truncated"
    assert readiness.why_unfinished(Model(source=llama)) is None
