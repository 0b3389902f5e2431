"""What a store keeps only to save time, and can make again."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import polars as pl

from ray_eval.core.files import Location
from ray_eval.core.fingerprints import release
from ray_eval.store import layout
from ray_eval.store.layout import StorePath
from ray_eval.store.leases import deleting
from ray_eval.store.store import Store

_CLEANED = {
    "texts": "corpora that were given in Python",
    "requests": "requests that lm-eval rendered",
    "tokenized": "tokenized corpora",
    "references": "references of gates",
    "sums": "tokens' losses that were kept for reuse",
    "baselines": "counts for baselines",
    "overlaps": "searches for overlaps",
    "servers": "servers' answers to probes",
}


@dataclass(frozen=True)
class Cache:
    """The tables that one computation makes on its way, by name."""

    store: Store
    kind: str
    key: str

    def get(self, name: object, compute: Callable[[], pl.DataFrame]) -> pl.DataFrame:
        """Computes a table once, or again if its file is lost or is another release's."""
        file = layout.cache(self.kind, self.key, f"{name}-{release()}.parquet")
        table = self.store.read_parquet(file)
        if table is not None:
            return pl.DataFrame(table)
        frame = compute()
        self.store.write_parquet(file, frame.to_arrow())
        return frame

    def clear(self) -> None:
        self.store.delete(layout.cache(self.kind, self.key))


def clear(store: Store, kind: str) -> None:
    store.delete(layout.cache(kind))


def keep_texts(store: Store, key: str, content: bytes) -> Location:
    file = layout.texts(key)
    store.write_if_changed(file, content)
    return store.locate(file)


def requests_file(checksum: str) -> StorePath:
    return layout.cache("requests", f"{checksum}.jsonl")


def requests_note(key: str) -> StorePath:
    """Returns the file that says which requests a task gave, with these data and settings."""
    return layout.cache("requests", f"{key}.json")


def server_note(key: str) -> StorePath:
    return layout.cache("servers", f"{key}.json")


def outline_folder(root: Location, fingerprint: str) -> Location:
    """This and the next are needed before the store is opened."""
    return root / layout.outline(fingerprint)


def files_index(root: Location) -> Location:
    return root / layout.FILES_INDEX


@contextmanager
def landmark(store: Store) -> Iterator[Location]:
    """Makes a file with a fresh name, as another node may have an old store at that path."""
    file = store.locate(layout.landmark(uuid.uuid4().hex))
    try:
        file.write(b"")
        yield file
    finally:
        file.delete()


def clean(store: Store, dry_run: bool) -> dict[str, int]:
    """Returns the bytes in each cache. No table is touched."""
    sizes = {
        told: sum(store.sizes(layout.cache(kind), recursive=True).values())
        for kind, told in _CLEANED.items()
    }
    if not dry_run:
        with deleting(store):
            for kind in _CLEANED:
                clear(store, kind)
            store.delete(layout.pending())  # drafts that were cut off before they were ready
    return sizes
