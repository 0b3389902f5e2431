"""Ties together the runs that are a scheduler's attempts at one launch of a job."""

from ray_eval.store import layout
from ray_eval.store.records import Change
from ray_eval.store.store import Store


def join_launch(store: Store, launch_id: str, run_id: str) -> list[Change]:
    """Notes the run as an attempt, and returns the regressions that the earlier ones stored."""
    folder = layout.launch(launch_id)
    earlier = store.entries(folder)
    store.write(layout.inside(folder, run_id), b"")
    regressions = []
    for attempt in earlier:
        if store.has_table("changes", attempt):
            changes = store.read_table("changes", attempt)
            regressions += Change.from_frame(changes.filter("is_regression"))
    return regressions
