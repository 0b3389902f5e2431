"""What `plan` says: what is left to score, and what that will cost."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from ray_eval.report.blocks import Block, Grid, Heading, Remark, size
from ray_eval.report.results import Row, by_text, engine_of, short_id


def plan_report(plan: Sequence[Row]) -> Iterator[Block]:
    counts = "windows", "tokens", "tokens_to_score"
    for title, rows in by_text(plan):
        yield Heading(title)
        cells = (
            [r["model"], short_id(r), engine_of(r), *(f"{r[n]:,}" for n in counts)] for r in rows
        )
        yield Grid(["model", "id", "engine", "windows", "tokens", "to score"], cells, left=3)
        if left := [row for row in rows if row["tokens_fed"]]:
            headers = "model", "tokens fed", "arithmetic", "memory", "worker hours"
            yield Grid(headers, map(_costs, left))
    most, least = (
        sum(row[name] for row in plan) for name in ("tokens_to_score", "tokens_at_least")
    )
    yield Remark(f"{most:,} tokens to score in all.")
    if least < most:
        yield Remark(f"These figures are the most. Sampling may stop after as few as {least:,}.")
    if stored := sum(row["bytes_to_store"] for row in plan):
        yield Remark(
            f"The reference's hidden states and head will add {size(stored)} to the store."
        )
    yield from map(Remark, _time([row for row in plan if row["tokens_fed"]]))


def _costs(row: Row) -> list[str]:
    hours = "–" if row["worker_hours"] is None else f"{row['worker_hours']:.3g}"
    flops = (
        size(int(row["flops"])).removesuffix("B")
        if row["flops"] < 1e15
        else f"{row['flops'] / 1e15:,.1f} P"
    )
    return [
        row["model"],
        f"{row['tokens_fed']:,}",
        f"{flops}FLOP",
        size(row["memory_bytes"]),
        hours,
    ]


def _time(left: Sequence[Row]) -> Iterator[str]:
    unseen = [f"{engine_of(r)} on {r['hardware']}" for r in left if r["worker_hours"] is None]
    for where in dict.fromkeys(unseen):
        yield f"The store has seen nothing scored by {where}, so the time is not known."
    if unseen or not left:
        return
    told = f"About {sum(row['worker_hours'] for row in left):.3g} worker hours"
    if all(row["workers"] for row in left):
        time = timedelta(seconds=round(sum(row["seconds"] for row in left)))
        told += f", or {time} with {max(row['workers'] for row in left)} worker(s)"
    yield f"{told}, by what the store has seen on {left[0]['hardware']}. Loading is not counted."
