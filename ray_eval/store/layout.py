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
_OUTLINE_VERSION = 2  # Raise it when an outline gets other files. The first had fewer templates.


def inside(folder: StorePath, name: str) -> StorePath:
    return StorePath(f"{folder}/{name}")


def parent(path: StorePath) -> StorePath:
    return StorePath(path.rpartition("/")[0])


def table_of(file: StorePath) -> str:
    return file.partition("/")[0]


def schema(table: str = "") -> StorePath:
    """Returns the empty file that gives the columns of a table that a measure declares."""
    return StorePath(f"schemas/{table}.parquet" if table else "schemas")


def table(name: str, key: str = "") -> StorePath:
    """Returns the folder of a table, or of its rows under one id."""
    return StorePath(f"{name}/{key}".rstrip("/"))


def table_file(name: str, key: str, number: int = 0) -> StorePath:
    return inside(table(name, key), f"{number:06}.parquet")


def row_file(name: str, key: str, names: Sequence[object]) -> StorePath:
    """Returns the file of one row, in a table that has a file for each."""
    return inside(table(name, key), f"{digest(names)[:16]}.parquet")


def pending(*names: str) -> StorePath:
    """Returns where a result's replacement is written before it takes that result's place."""
    return StorePath("/".join(["pending", *names]))


def summary(run_id: str) -> StorePath:
    return StorePath(f"summaries/{run_id}.md")


def last_change(series: str) -> StorePath:
    return StorePath(f"index/last-change-{digest(series)[:16]}")


def lease(name: str = "") -> StorePath:
    return StorePath(f"leases/{name}".rstrip("/"))


def launch(launch_id: str) -> StorePath:
    """Returns the folder that has an empty file for each of its runs."""
    return StorePath(f"launches/{digest(launch_id)[:16]}")


def tokenizer(fingerprint: str) -> StorePath:
    return StorePath(f"tokenizers/{fingerprint}.json")


def tracked(*names: str) -> StorePath:
    """Returns where the store notes what has been logged to trackers."""
    return StorePath("/".join(["tracked", *names]))


def outline(fingerprint: str) -> StorePath:
    """Returns the folder for the config and tokenizer of a converted checkpoint."""
    return StorePath(f"outlines/{_OUTLINE_VERSION}/{fingerprint}")


def sums(key: str = "", *, by_token: bool) -> StorePath:
    """Returns where documents' sums are kept. Values for each token are large, and so a cache."""
    return StorePath(f"{cache('sums') if by_token else 'sums'}/{key}".rstrip("/"))


# Shards. Those that were made in different ways, or for an earlier result, never meet.


def shard_roots(key: str, labels: Sequence[str]) -> list[StorePath]:
    """Returns a folder for every choice among these optional outputs. The last has them all."""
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
    """Returns a file by which other nodes tell that they see this very store."""
    return cache(f"driver-{token}")
