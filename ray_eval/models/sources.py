"""Where a model's files come from, and what they are known by."""

from collections.abc import Iterable
from dataclasses import dataclass

import huggingface_hub

from ray_eval.core.files import Location
from ray_eval.core.fingerprints import checksums, digest
from ray_eval.spec.engine_options import is_gguf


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
    """The name of the file, or of its first part, if the model is a file and not the folder."""
    templates: tuple[tuple[str, str], ...] = ()
    """The checksums of its additional chat templates, which are no part of the fingerprint."""

    @classmethod
    def of(
        cls,
        folder: Location,
        sizes: dict[str, int],
        file: str | None = None,
        templates: Iterable[str] = (),
    ) -> "FolderSource":
        sums = dict(zip(sizes, checksums(folder / name for name in sizes), strict=True))
        template_sums = tuple((name, sums.pop(name)) for name in templates)
        # A file's name is the model's name, and no part of its identity.
        fingerprint = digest(list(sums.values()) if file else sums)
        return cls(folder, tuple(sizes.items()), fingerprint, file, template_sums)

    def __str__(self) -> str:
        return str(self.folder / self.file if self.file else self.folder)

    @property
    def is_gguf(self) -> bool:
        return self.file is not None and is_gguf(self.file)

    def has_changed(self) -> bool:
        try:
            return self.of(self.folder, dict(self.sizes), self.file, dict(self.templates)) != self
        except FileNotFoundError:
            return True


Files = HubSource | FolderSource


@dataclass(frozen=True)
class NoSource:
    """Stands for the weights of a live module, of a server, or of a factory that needs no file."""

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
    scripts: tuple[tuple[str, str], ...] = ()
    """The path and the checksum of each file of code or settings that the command uses."""

    def __str__(self) -> str:
        return str(self.given)


@dataclass(frozen=True)
class Merged:
    """A base with a LoRA adapter added into its weights."""

    given: Files
    base: Files
    trust_remote_code: bool
    unused_weights: tuple[str, ...]
    resized_to: int | None
    """The number of embeddings that it was trained with, unless that is the base's."""
    depends_on_tying: bool
    dtype: str = "auto"
    """The evaluation's dtype, since a narrower one would round the adapter away."""

    @property
    def fingerprint(self) -> str:
        return digest(["merged", self.given.fingerprint, self.base.fingerprint, self.dtype])

    def __str__(self) -> str:
        return str(self.given)


@dataclass(frozen=True)
class Restored:
    """A trainer's state dict or distributed checkpoint, put into its base's architecture."""

    given: FolderSource
    base: Files
    """The config and code of the architecture, which may be in the checkpoint's own folder."""
    has_own_config: bool
    """Whether its own config takes the place of a base's, which says something else."""
    key: str | None
    overrides: str
    """The job's changes to the config, as JSON."""
    trust_remote_code: bool
    unused_weights: tuple[str, ...]

    @property
    def fingerprint(self) -> str:
        sources = self.given.fingerprint, self.base.fingerprint
        return digest(["restored", *sources, self.key, self.overrides])

    def __str__(self) -> str:
        return str(self.given)


Made = Converted | Merged | Restored
"""Each node that needs such a model makes it."""
Source = Files | NoSource | Made


def inputs_of(source: Source) -> list[Source]:
    if isinstance(source, Merged | Restored):
        return [source.base, source.given]
    return [source.given if isinstance(source, Converted) else source]


def folders_of(source: object) -> list[FolderSource]:
    inputs = inputs_of(source) if isinstance(source, Source) else []
    return [one for one in inputs if isinstance(one, FolderSource)]


def templates_of(source: object) -> tuple[tuple[str, str], ...]:
    return source.templates if isinstance(source, FolderSource) else ()


def _snapshot_of(source: HubSource) -> Location | None:
    """Returns its folder in this machine's cache of the hub, if it has one."""
    for name in "config.json", "adapter_config.json":
        cached = huggingface_hub.try_to_load_from_cache(
            source.repository, name, revision=source.fingerprint
        )
        if isinstance(cached, str):
            return Location(cached).parent
    return None


def size_on_disk(source: Source) -> int | None:
    """Returns the bytes of the weights. A hub model's are known only where it has been loaded."""
    if isinstance(source, Merged):
        base = size_on_disk(source.base)
        adapter = size_on_disk(source.given)
        return base + adapter if base and adapter else None
    if isinstance(source, HubSource):
        folder = _snapshot_of(source)
        return weight_bytes(folder.files()) if folder else None
    if isinstance(source, FolderSource):
        return weight_bytes(dict(source.sizes))
    return None


def weight_bytes(sizes: dict[str, int]) -> int | None:
    # Some folders hold the weights in several forms, of which a loader takes the first.
    for form in ".gguf", ".safetensors", ".bin":
        total = sum(size for name, size in sizes.items() if name.lower().endswith(form))
        if total:
            return total
    return None
