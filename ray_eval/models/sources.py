"""Where a model's files come from, and what they are known by."""

from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from ray_eval.core.files import Location
from ray_eval.core.fingerprints import checksums, digest
from ray_eval.spec.job import is_gguf


@dataclass(frozen=True)
class HubSource:
    """Files on the Hugging Face hub, known by their commit."""

    repository: str
    fingerprint: str

    def __str__(self) -> str:
        return self.repository


@dataclass(frozen=True)
class FolderSource:
    """Files in a folder, on disk or in a bucket, known by their content."""

    folder: Location
    sizes: tuple[tuple[str, int], ...]
    fingerprint: str
    file: str | None = None
    """Where the model is one file and not the folder, its name, or that of its first part."""

    @classmethod
    def of(cls, folder: Location, sizes: dict[str, int], file: str | None = None) -> "FolderSource":
        sums = checksums(folder / name for name in sizes)
        # A file's name is the model's name, and no part of its identity.
        fingerprint = digest(sums if file else dict(zip(sizes, sums, strict=True)))
        return cls(folder, tuple(sizes.items()), fingerprint, file)

    def __str__(self) -> str:
        return str(self.folder / self.file if self.file else self.folder)

    @property
    def is_gguf(self) -> bool:
        return self.file is not None and is_gguf(self.file)

    def has_changed(self) -> bool:
        try:
            return self.of(self.folder, dict(self.sizes), self.file) != self
        except FileNotFoundError:
            return True


@dataclass(frozen=True)
class NoSource:
    """Of a factory that needs no file."""

    name: str
    fingerprint = ""

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Converted:
    """What a command makes of a checkpoint in a trainer's own format."""

    given: FolderSource
    command: tuple[str, ...]
    run_in: str
    fingerprint: str

    def __str__(self) -> str:
        return str(self.given)


@dataclass(frozen=True)
class Merged:
    """A base with a LoRA adapter added into its weights."""

    given: HubSource | FolderSource
    base: HubSource | FolderSource
    trust_remote_code: bool
    dtype: str = "auto"
    """That of the evaluation, since a narrower one would round the adapter away."""

    @property
    def fingerprint(self) -> str:
        return digest(["merged", self.given.fingerprint, self.base.fingerprint, self.dtype])

    def __str__(self) -> str:
        return str(self.given)


Made = Converted | Merged
"""Each node that needs such a model makes it."""
Source = HubSource | FolderSource | NoSource | Made


def inputs_of(source: Source) -> list[Source]:
    if isinstance(source, Merged):
        return [source.base, source.given]
    return [source.given if isinstance(source, Converted) else source]


def folders_of(source: object) -> list[FolderSource]:
    inputs = inputs_of(source) if isinstance(source, Source) else []
    return [one for one in inputs if isinstance(one, FolderSource)]


def size_on_disk(source: Source) -> int | None:
    """The bytes of the weights. Those of a hub model are known where it has been loaded."""
    if isinstance(source, Merged):
        base, adapter = map(size_on_disk, inputs_of(source))
        return base and adapter and base + adapter
    if isinstance(source, HubSource):
        names = "config.json", "adapter_config.json"
        where = {"repo_id": source.repository, "revision": source.fingerprint}
        cached = (huggingface_hub.try_to_load_from_cache(filename=n, **where) for n in names)
        config = next((file for file in cached if isinstance(file, str)), None)
        return weight_bytes(Location(str(Path(config).parent)).files() if config else {})
    return weight_bytes(dict(source.sizes)) if isinstance(source, FolderSource) else None


def weight_bytes(sizes: dict[str, int]) -> int | None:
    # Some folders hold the weights in several forms, of which a loader takes the first.
    forms = (".gguf", ".safetensors", ".bin")
    totals = (sum(size for n, size in sizes.items() if n.lower().endswith(form)) for form in forms)
    return next(filter(None, totals), None)
