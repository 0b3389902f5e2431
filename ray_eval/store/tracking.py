"""What the store keeps for trackers: which results each has had, and TensorBoard's files."""

import uuid
from dataclasses import dataclass

from ray_eval.core.files import Location
from ray_eval.store import layout
from ray_eval.store.store import Store


@dataclass(frozen=True)
class Ledger:
    """The results that were logged to one destination."""

    store: Store
    destination: str

    def keys(self) -> set[str]:
        return set(self.store.sizes(layout.tracked(self.destination)))

    def add(self, key: str) -> None:
        self.store.write(layout.tracked(self.destination, key), b"")

    def store_key(self) -> str:
        """Tells this store's runs from those of another that has, or once had, the same path."""
        if not (key := self.store.read(file := layout.tracked("key"))):
            self.store.write(file, key := uuid.uuid4().hex.encode())
        return key.decode(errors="replace")


def tensorboard_folder(store: Store) -> Location:
    return store.locate(layout.TENSORBOARD)
