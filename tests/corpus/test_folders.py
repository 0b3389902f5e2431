"""Corpora of many files, laid out as they are published."""

import gzip
import json
import subprocess

import pytest

from ray_eval import InputError
from tests.support import quantize
from tests.support.corpora import read, texts_of, write_files

SAVE = """
import sys, datasets
splits = {name: datasets.Dataset.from_dict({"text": list(texts)}) for name, texts in
          [("train", "xy"), ("test", "abc")]}
datasets.DatasetDict(splits).save_to_disk(sys.argv[1], num_shards={"train": 1, "test": 2})
datasets.load_from_disk(sys.argv[1]).map(lambda row: {"text": "mapped"})
"""


def line(text, **more):
    return json.dumps({"text": text, **more}).encode() + b"\n"


def test_folders_and_globs_are_read_in_order(tmp_path):
    names = "b/2.jsonl", "c.jsonl", "a.jsonl", ".hidden.jsonl", "__MACOSX/a.jsonl"
    notes = {"_SUCCESS": b"", "README.md": b"about", "dataset_info.json": b"{\n}"}
    folder = write_files(tmp_path / "é [1]", {name: line(name) for name in names} | notes)
    for source in folder, folder / "**" / "*.jsonl":
        assert texts_of(source) == ["a.jsonl", "b/2.jsonl", "c.jsonl"]
    assert texts_of(folder / "*.jsonl") == ["a.jsonl", "c.jsonl"]
    assert [document[:2] for document in read(folder / "*.md")] == [("about", "README.md")]


def test_the_domain_is_a_folder_a_file_or_a_field(tmp_path):
    files = {
        f"{source}/{split}/{part}.jsonl.gz": gzip.compress(line(split, subdomain=part.upper()))
        for source, part in [("c4_en", "c4"), ("m2d2", "Art"), ("m2d2", "Math")]
        for split in ("test", "val")
    }
    tests = write_files(tmp_path, files) / "*" / "test" / "*"
    for keys, domains in [
        ({"domain_from": "folder"}, ["c4_en", "m2d2", "m2d2"]),
        ({"domain_from": "file"}, ["c4", "Art", "Math"]),
        ({"domain_field": "subdomain"}, ["C4", "ART", "MATH"]),
    ]:
        assert [(d.text, d.domain) for d in read(tests, **keys)] == [("test", d) for d in domains]


def test_a_folder_of_source_files(tmp_path):
    code = {"README.md": b"# a\n", "src/__init__.py": b"", "src/a.py": b"a = 1\r\n"}
    write_files(tmp_path, code | {".git/HEAD": b"x", "src/__pycache__/a.pyc": b"\0"})
    expected = [("# a\n", "README.md"), ("", "src/__init__.py"), ("a = 1\n", "src/a.py")]
    assert [document[:2] for document in read(tmp_path)] == expected

    write_files(tmp_path, {"package.json": b"{\n}", "logo.png": b"\x89PNG"})
    with pytest.raises(InputError, match=r"both records \(package\.json\) .* --format text"):
        read(tmp_path)
    with pytest.raises(InputError, match=r"logo\.png, line 1: this is not text"):
        read(tmp_path, format="text")
    assert texts_of(tmp_path, format="text", skip_broken=True) == ["# a\n", "{\n}", "", "a = 1\n"]


@pytest.mark.long
def test_a_folder_that_datasets_saved(tmp_path):
    # The quantizer's environment has `datasets`.
    subprocess.run([quantize.PYTHON, "-c", SAVE, tmp_path], check=True, capture_output=True)
    assert list(tmp_path.glob("test/cache-*.arrow"))
    assert texts_of(tmp_path / "test") == texts_of(tmp_path, split="test") == [*"abc"]
    with pytest.raises(InputError, match=r"Give --split\. Choose from: test, train"):
        read(tmp_path)
    next(tmp_path.glob("test/data-00001*")).unlink()
    with pytest.raises(InputError, match=r"data-00001-of-00002\.arrow is missing"):
        read(tmp_path / "test")


def test_no_file_is_passed_over_or_read_twice_in_silence(tmp_path):
    write_files(tmp_path, {"licenses.jsonl": line("a"), "README.jsonl": line("b"), "LICENSE": b"c"})
    assert texts_of(tmp_path) == ["b", "a"]
    write_files(tmp_path, {"licenses.jsonl.gz": gzip.compress(line("a"))})
    with pytest.raises(InputError, match="one text in two forms"):
        read(tmp_path)
    (tmp_path / "gone.jsonl").symlink_to(tmp_path / "absent")
    with pytest.raises(InputError, match=r"gone\.jsonl is a link to nothing"):
        read(tmp_path / "*.jsonl")


def test_links_and_backups_add_no_second_copy(tmp_path):
    names = "v2/a.txt", "v2/a.txt~", "v2/a.txt.bak", "v2/#a.txt#", "v2/b.orig"
    write_files(tmp_path / "c", {name: name.encode() for name in names})
    write_files(tmp_path, {"elsewhere.txt": b"linked"})
    (tmp_path / "c/latest").symlink_to("v2")
    for name in "x.txt", "y.txt":
        (tmp_path / "c" / name).symlink_to(tmp_path / "elsewhere.txt")
    found = [(document.id, document.text) for document in read(tmp_path / "c")]
    assert found == [("v2/a.txt", "v2/a.txt"), ("v2/b.orig", "v2/b.orig"), ("x.txt", "linked")]
    assert texts_of(tmp_path / "c/v2/*.bak") == ["v2/a.txt.bak"]
