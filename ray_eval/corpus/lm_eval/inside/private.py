"""Keeps the caches of `datasets` from hiding an edit. One of its private names is used here."""

from pathlib import Path
from typing import Any

import datasets


def load_afresh(scratch: str) -> None:
    """Has local data, and all that `Dataset.map` makes, cached in this folder and so for one job.

    The usual cache misses a change to a folder's files, or to a helper of the mapped function.
    Without any, a task that shuffles its choices would shuffle them anew for each pass.
    """
    load = datasets.load_dataset

    def load_dataset(path: str, *arguments: Any, **options: Any) -> Any:
        files = options.get("data_files") or options.get("data_dir")
        is_of_format = "/" not in path and files and "://" not in str(files)  # such as "json"
        if is_of_format or Path(path).is_dir():
            options["cache_dir"] = scratch
        return load(path, *arguments, **options)

    datasets.load_dataset = load_dataset
    if hasattr(datasets.Dataset, "_get_cache_file_path"):
        datasets.Dataset._get_cache_file_path = lambda _, name: f"{scratch}/cache-{name}.arrow"
    else:
        datasets.disable_caching()
