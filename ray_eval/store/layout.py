"""Every path in a store, from its root. docs/tables.md draws the folders."""

import itertools
from collections.abc import Sequence
from datetime import datetime
from typing import NewType

from ray_eval.core.fingerprints import digest

StorePath = NewType("StorePath", str)
"""The store takes no plain string, so the type checker refuses a path that is made elsewhere."""

MARKER = StorePath("store.json")
SUMMARY = StorePath("summary.md")
REPORT = StorePath("report.html")
SHARDS = StorePath("shards")
RESULTS_INDEX = StorePath("index/results.parquet")
TENSORBOARD = StorePath("tensorboard")
FILES_INDEX = StorePath("index/files.json")


def inside(folder: StorePath, name: str) -> StorePath:
    return StorePath(f"{folder}/{name}")


def table(name: str, key: str = "") -> StorePath:
    """All of a table, or its rows under one id."""
    return StorePath(f"{name}/{key}".rstrip("/"))


def table_file(name: str, key: str, number: int = 0) -> StorePath:
    return inside(table(name, key), f"{number:06}.parquet")


def row_file(name: str, key: str, names: Sequence[object]) -> StorePath:
    """Of a table that has a file for each row."""
    return inside(table(name, key), f"{digest(names)[:16]}.parquet")


def pending(*names: str) -> StorePath:
    """Where a result's replacement is written, before it takes that result's place."""
    return StorePath("/".join(["pending", *names]))


def summary(run_id: str) -> StorePath:
    return StorePath(f"summaries/{run_id}.md")


def tokenizer(fingerprint: str) -> StorePath:
    return StorePath(f"tokenizers/{fingerprint}.json")


def tracked(*names: str) -> StorePath:
    """What has been logged to trackers."""
    return StorePath("/".join(["tracked", *names]))


def outline(fingerprint: str) -> StorePath:
    """The config and tokenizer of a converted checkpoint."""
    return StorePath(f"outlines/{fingerprint}")


def sums(key: str = "", *, by_token: bool) -> StorePath:
    """Of documents, for reuse. Those with a value for each token are large, and so a cache."""
    return StorePath(f"{cache('sums') if by_token else 'sums'}/{key}".rstrip("/"))


# Shards. Those that were made in different ways, or for an earlier result, never meet.


def shard_roots(key: str, labels: Sequence[str]) -> list[StorePath]:
    """One for every choice among these optional outputs, and last that of all."""
    choices = itertools.product(*(["", f"-{label}"] for label in labels))
    return [inside(SHARDS, key + "".join(chosen)) for chosen in choices]


def generation(root: StorePath, replaces: datetime | None) -> StorePath:
    return inside(root, f"after-{replaces:%Y%m%d-%H%M%S-%f}" if replaces else "first")


# Caches, which `clean` deletes.


def cache(kind: str, *names: object) -> StorePath:
    return StorePath("/".join(map(str, ["cache", kind, *names])))


def texts(key: str) -> StorePath:
    return cache("texts", f"{key}.jsonl")


def landmark(token: str) -> StorePath:
    """A file by which other nodes tell that they see this very store."""
    return cache(f"driver-{token}")
