"""Reports what helps to read a result: its reference points, its confidence and its spread."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ray_eval.report.blocks import Block, Remark, Table, table
from ray_eval.report.formats import count, interval, number, size
from ray_eval.report.labels import marked
from ray_eval.store.columns import Interval, Row
from ray_eval.store.records import Result

_COSTLIEST = 5
_CHARACTERS_BEFORE = 44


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
            repr(token["text_before"][-_CHARACTERS_BEFORE:]),
            repr(token["token"]),
            repr(token["top_token"]),
            number(token["nll"] / math.log(2), 1),
        ]
        for token in tokens[:_COSTLIEST]
    ]
    headers = "document", "after", "costly token", "expected", "bits"
    return table(headers, rows, names=4, folding=(0, 1))
