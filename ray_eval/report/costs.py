"""Reports what `plan` found: what is left to score, and what that will cost."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from ray_eval.report.blocks import Block, Heading, Remark, table
from ray_eval.report.formats import count, short_id, size
from ray_eval.report.labels import engine_label
from ray_eval.report.previews import previews_report
from ray_eval.spec.engine_options import SERVER
from ray_eval.store.columns import Row
from ray_eval.store.records import protocol_label

_SETTINGS = ("context", "stride", "max_documents", "max_windows")


def plan_report(plan: Sequence[Row]) -> Iterator[Block]:
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in plan:
        protocol = protocol_label(row["protocol"], **{name: row.get(name) for name in _SETTINGS})
        title = f"{row['corpus']} · {protocol}"
        groups.setdefault((title, row["corpus_fingerprint"]), []).append(row)
    for (title, _), rows in groups.items():
        yield Heading(title)
        headers = ["model", "id", "engine", "windows", "tokens", "to score"]
        yield table(headers, map(_work, rows), names=3)
        costs = [_costs(row) for row in rows if row["tokens_fed"]]
        if costs:
            yield table(["model", "tokens fed", "arithmetic", "memory", "worker hours"], costs)
        yield from previews_report(rows)

    most = sum(row["tokens_to_score"] for row in plan)
    least = sum(row["tokens_at_least"] for row in plan)
    yield Remark(f"{most:,} tokens to score in all.")
    if least < most:
        yield Remark(f"These figures are the most. Sampling may stop after as few as {least:,}.")
    stored = sum(row["bytes_to_store"] for row in plan)
    if stored:
        yield Remark(f"What the reference leaves for its candidates will take {size(stored)}.")
    yield from map(Remark, _time([row for row in plan if row["tokens_fed"]]))


def _engine(row: Row) -> str:
    return engine_label(row["engine"], row["dtype"])


def _work(row: Row) -> list[str]:
    amounts = row["windows"], row["tokens"], row["tokens_to_score"]
    return [row["model"], short_id(row["evaluation_id"]), _engine(row), *map(count, amounts)]


def _costs(row: Row) -> list[str]:
    hours = "–" if row["worker_hours"] is None else f"{row['worker_hours']:.3g}"
    memory = size(row["memory_bytes"])
    return [row["model"], count(row["tokens_fed"]), _flops(row["flops"]), memory, hours]


def _flops(flops: float | None) -> str:
    if flops is None:
        return "–"
    if flops >= 1e15:
        return f"{flops / 1e15:,.1f} PFLOP"
    return size(int(flops)).removesuffix("B") + "FLOP"


def _time(to_score: Sequence[Row]) -> Iterator[str]:
    untimed = [row for row in to_score if row["worker_hours"] is None]
    if any(row["engine"] == SERVER for row in untimed):
        yield "A server's time is not known."
    loaded = [row for row in untimed if row["engine"] != SERVER]
    for where in dict.fromkeys(f"{_engine(row)} on {row['hardware']}" for row in loaded):
        yield f"The store has seen nothing scored by {where}, so the time is not known."
    if untimed or not to_score:
        return
    estimate = f"About {sum(row['worker_hours'] for row in to_score):.3g} worker hours"
    if all(row["workers"] for row in to_score):
        time = timedelta(seconds=round(sum(row["seconds"] for row in to_score)))
        estimate += f", or {time} with {max(row['workers'] for row in to_score)} worker(s)"
    hardware = to_score[0]["hardware"]
    yield f"{estimate}, by what the store has seen on {hardware}. Loading is not counted."
