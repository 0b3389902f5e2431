"""Reports what helps to read a result: its reference points, its confidence and its spread."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ray_eval.corpus.segments import EMITTED_PARTS
from ray_eval.report.blocks import Block, Remark, Table, table
from ray_eval.report.formats import count, interval, number, percent, size, small
from ray_eval.report.labels import marked
from ray_eval.report.tokens import bracketed, in_context
from ray_eval.store.columns import Interval, Row
from ray_eval.store.records import Comparison, Result

_COSTLIEST = 5


class ReferencePoint(NamedTuple):
    name: str
    ppl: float | None
    bpb: float | None
    compressed_bytes: int | None


def reference_point(baseline: Row, result: Result) -> ReferencePoint:
    """Scales a baseline's size to the scored text: compressors also read what was left out."""
    share = result.bytes / baseline["bytes"] if baseline["bytes"] else 1
    compressed_bytes = round(baseline["compressed_bytes"] * share)
    return ReferencePoint(baseline["baseline"], baseline["ppl"], baseline["bpb"], compressed_bytes)


def baselines_report(result: Result, baselines: Sequence[Row]) -> Iterator[Block]:
    """Lists the baselines with the model among them, the worst first."""
    points = [reference_point(baseline, result) for baseline in baselines]
    points.append(
        ReferencePoint(marked(result), result.ppl.value, result.bpb.value, result.compressed_bytes)
    )
    if result.description_bytes and result.bytes:
        bpb = 8 * result.description_bytes / result.bytes
        name = "the model with its weights"
        points.append(ReferencePoint(name, None, bpb, result.description_bytes))
    rows = [
        [point.name, number(point.ppl, 2), number(point.bpb, 4), size(point.compressed_bytes)]
        for point in sorted(points, key=lambda point: -(point.bpb or 0))
    ]
    yield table(["reference point", "perplexity", "bits/byte", f"{size(result.bytes)} in"], rows)
    yield Remark(
        "Unigram and bigram are fitted to this very text, and bound only models with as little "
        "context."
    )


def emitted_report(results: Sequence[Result], first_header: str) -> Iterator[Block]:
    """Gives the loss on all that the assistant emits in chats, and on each part that they have."""
    emitted = [result.emitted.to_row() for result in results]
    parts = [p.label for p in EMITTED_PARTS if any(row[f"{p.label}_tokens"] for row in emitted)]
    rows = [
        [
            marked(result),
            count(result.emitted.emitted_tokens),
            *interval(result.emitted.emitted_loss, 3),
            *(number(row[f"{part}_loss"], 3) for part in parts),
        ]
        for result, row in zip(results, emitted, strict=True)
    ]
    headers = [first_header, "emitted", "loss", "95% interval", *map(_title, parts)]
    yield table(headers, rows)
    yield Remark(
        "The loss is in nats per token, over all that the assistant emits. Perplexity and bits per "
        "byte are those of its reasoning and content."
    )


def turn_parts_report(comparison: Comparison) -> Iterator[Block]:
    """Gives the paired measures of each part of the assistant's turns, if it is on chats."""
    if not comparison.turn_parts:
        return
    rows = [
        [
            _title(part.turn_part),
            count(part.tokens),
            number(part.ppl_ratio.value, 4),
            small(part.kld),
            percent(part.top1_agreement),
        ]
        for part in comparison.turn_parts
    ]
    headers = ["part of a turn", "tokens", "ppl ratio"]
    if comparison.paired.kld.value is not None:
        headers += ["KLD", "top-1"]
    yield table(headers, [row[: len(headers)] for row in rows])
    yield Remark(
        "The comparison is over all of these parts. Only bits per byte are those of the reasoning "
        "and content."
    )


def _title(turn_part: str) -> str:
    return turn_part.replace("_", " ")


def confidence_report(results: Sequence[Result]) -> Iterator[Block]:
    calibration = []
    spread = []
    needed = []
    for one in results:
        calibration.append(
            [
                marked(one),
                number(one.ppl.value, 2),
                number(one.entropy_ppl.value, 2),
                number(one.top1_accuracy.value, 4),
                number(one.best_temperature, 3),
                number(one.best_temperature_ppl, 2),
            ]
        )
        nats = one.nll_std, one.nll_median, one.nll_p90, one.nll_p99, one.nll_p999, one.nll_max
        spread.append([marked(one), *(number(value, 2) for value in nats)])
        tokens = one.tokens, one.tokens_needed, one.tokens_needed_iid
        needed.append([marked(one), *map(count, tokens)])
    headers = "model", "perplexity", "own perplexity", "top-1", "best T", "ppl at best T"
    yield table(headers, calibration)
    yield table(["nats a token", "σ", "median", "90%", "99%", "99.9%", "max"], spread)
    yield table(["tokens", "scored", "needed for ±1%", "if they were independent"], needed)


def temperatures_table(temperatures: Sequence[Row]) -> Table:
    rows = []
    for row in temperatures:
        ppl = Interval(row["ppl"], row["ppl_low"], row["ppl_high"])
        rows.append([f"{row['temperature']:g}", *interval(ppl, 2), number(row["entropy_ppl"], 2)])
    return table(["temperature", "perplexity", "95% interval", "own perplexity"], rows)


def costliest_table(tokens: Sequence[Row]) -> Table:
    rows = [
        [
            token["document_id"],
            in_context(token),
            bracketed(token["top_token"]),
            number(token["nll"] / math.log(2), 1),
        ]
        for token in tokens[:_COSTLIEST]
    ]
    headers = "document", "costliest tokens, in ⟦⟧", "expected", "bits"
    return table(headers, rows, names=3, folding=(0, 1))
