"""Lets training runs that start at the same moment take different names.

Each writes a file and then looks for others'. Two may both give way, but never both go on.
"""

from ray_eval.core.fingerprints import digest
from ray_eval.store import layout
from ray_eval.store.layout import StorePath
from ray_eval.store.store import Store


def claim_series(store: Store, series: str, claim: str) -> bool:
    """Returns whether nobody else has a claim to the name. If so, this claim stays."""
    store.write(layout.inside(_folder(series), claim), b"")
    is_alone = store.sizes(_folder(series)).keys() <= {claim}
    if not is_alone:
        release_series(store, series, claim)
    return is_alone


def release_series(store: Store, series: str, claim: str) -> None:
    store.delete(layout.inside(_folder(series), claim))


def _folder(series: str) -> StorePath:
    return layout.cache("series", digest(series)[:16])
