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

    def has(self, key: str) -> bool:
        return self.store.holds(layout.tracked(self.destination, key))

    def add(self, key: str) -> None:
        self.store.write(layout.tracked(self.destination, key), b"")

    def remove(self, key: str) -> None:
        self.store.delete(layout.tracked(self.destination, key))

    def last_at(self, point: str) -> str | None:
        """Returns the key of the result that was logged last at a curve's step."""
        key = self.store.read(layout.tracked(self.destination, f"point-{point}"))
        return key.decode(errors="replace") if key else None

    def put_at(self, point: str, key: str) -> None:
        self.store.write(layout.tracked(self.destination, f"point-{point}"), key.encode())

    def owner_of(self, curve: str) -> str | None:
        """Returns the kind of result that has a curve's plain name, if that is recorded."""
        owner = self.store.read(layout.tracked(self.destination, f"curve-{curve}"))
        return owner.decode(errors="replace") if owner else None

    def give(self, curve: str, owner: str) -> None:
        self.store.write(layout.tracked(self.destination, f"curve-{curve}"), owner.encode())

    def store_key(self) -> str:
        """Tells this store's runs from those of another that has, or once had, the same path."""
        file = layout.tracked("key")
        key = self.store.read(file)
        if not key:
            key = uuid.uuid4().hex.encode()
            self.store.write(file, key)
        return key.decode(errors="replace")


def tensorboard_folder(store: Store) -> Location:
    return store.locate(layout.TENSORBOARD)
