"""Files that live in this process, for steps that are to leave none behind."""

from dataclasses import dataclass, field, replace

import pyarrow as pa

from ray_eval.core.files import Location


@dataclass(frozen=True)
class InMemory(Location):
    """As much of a folder as a store needs to prepare, score and reduce."""

    url: str = "memory://ray-eval"
    contents: dict[str, bytes] = field(default_factory=dict, compare=False, repr=False)

    def __truediv__(self, name: str) -> "InMemory":
        return replace(self, url=f"{self.url}/{name}")

    def fork(self) -> "InMemory":
        """With the same files, to which each then adds on its own."""
        return replace(self, contents=dict(self.contents))

    def size(self) -> int | None:
        return len(self.contents[self.url]) if self.url in self.contents else None

    def files(self, *, recursive: bool = False) -> dict[str, int]:
        names = (url[len(self.url) + 1 :] for url in sorted(self._within()))
        return {
            n: len(self.contents[f"{self.url}/{n}"]) for n in names if recursive or "/" not in n
        }

    def open(self) -> pa.NativeFile:
        if self.url not in self.contents:
            raise FileNotFoundError(self.url)
        return pa.BufferReader(self.contents[self.url])

    def write(self, content: bytes | pa.Buffer) -> None:
        self.contents[self.url] = bytes(content)

    def delete(self) -> None:
        for url in self.url, *self._within():
            self.contents.pop(url, None)

    def _within(self) -> list[str]:
        return [url for url in list(self.contents) if url.startswith(f"{self.url}/")]
