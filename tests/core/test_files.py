from types import SimpleNamespace

import pytest
from pyarrow import fs

from ray_eval.core import files, fingerprints
from ray_eval.core.files import Location
from tests.support.nodes import free_port


def test_a_google_bucket_that_does_not_answer_is_given_up(monkeypatch):
    """The real client, without credentials, on a port of this machine that nothing listens to."""

    from_uri = fs.FileSystem.from_uri

    def on_loopback(url):
        here = f"&scheme=http&endpoint_override=127.0.0.1:{free_port()}"
        assert "?" in url
        return from_uri(url.replace("gs://", "gs://anonymous@") + here)

    monkeypatch.setattr(files, "GCS_RETRY_SECONDS", 1)
    monkeypatch.setattr(files.fs, "FileSystem", SimpleNamespace(from_uri=on_loopback))
    with pytest.raises(OSError, match=r"(?i)retry policy exhausted"):
        Location("gs://nowhere/file").size()


@pytest.mark.parametrize("spoil", [lambda _: b"", lambda kept: kept[:-1], lambda _: bytes(97)])
def test_a_spoilt_cache_of_hashes_gives_no_two_files_one_hash(tmp_path, monkeypatch, spoil):
    def hashes(store):
        with fingerprints.sharing_memory(Location(str(tmp_path / store))):
            return fingerprints.checksums(Location(str(tmp_path / name)) for name in "ab")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(fingerprints, "SETTLING_SECONDS", -1)
    for name in "ab":
        (tmp_path / name).write_text(name)
    first = hashes("one")
    for file in (remembered := list(tmp_path.glob("ray-eval/hashes/*"))):
        file.write_bytes(spoil(file.read_bytes()))
    assert (len(remembered), hashes("other")) == (2, first)
