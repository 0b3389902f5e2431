"""Frees the room that a store's caches take. No table is touched."""

from ray_eval.store.store import Store

_CACHES = {
    "tokenized": "tokenized corpora",
    "references": "references of gates",
    "baselines": "counts for baselines",
    "overlaps": "searches for overlaps",
}


def clean(store: Store, dry_run: bool) -> dict[str, int]:
    """The bytes in each cache."""
    sizes = {}
    for name, told in _CACHES.items():
        folder = store.root / "cache" / name
        sizes[told] = sum(folder.files(recursive=True).values())
        if not dry_run:
            store.discard_shards(f"cache/{name}")
    return sizes
