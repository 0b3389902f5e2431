"""What helps to read a result: its reference points, its confidence and its spread."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ray_eval.report.blocks import Block, Grid, Remark, interval, number, size

Row = Mapping[str, Any]

_COSTLIEST = 5
_CHARS_BEFORE = 44
_IN_SAMPLE = (
    "Unigram and bigram are fitted to this very text, and bound only models with as little context."
)


def on_scored_text(baseline: Row, result: Row) -> dict[str, Any]:
    """Compressors also read what a protocol leaves out, so their sizes are scaled to the rest."""
    share = result["bytes"] / baseline["bytes"] if baseline["bytes"] else 1
    return {**baseline, "compressed_bytes": round(baseline["compressed_bytes"] * share)}


def reference_points(result: Row, baselines: Sequence[Row]) -> list[Row]:
    """The baselines with the model among them, the worst first."""
    rows: list[Row] = [on_scored_text(row, result) for row in baselines]
    rows.append({**result, "baseline": result["model"]})
    if (whole := result["description_bytes"]) and result["bytes"]:
        both = {"compressed_bytes": whole, "bpb": 8 * whole / result["bytes"], "ppl": None}
        rows.append({"baseline": "the model with its weights", **both})
    return sorted(rows, key=lambda row: -(row["bpb"] or 0))


def baselines_report(result: Row, baselines: Sequence[Row]) -> Iterator[Block]:
    cells = (
        [r["baseline"], number(r["ppl"], 2), number(r["bpb"], 4), size(r["compressed_bytes"])]
        for r in reference_points(result, baselines)
    )
    yield Grid(["reference point", "perplexity", "bits/byte", f"{size(result['bytes'])} in"], cells)
    yield Remark(_IN_SAMPLE)


def confidence_report(results: Sequence[Row]) -> Iterator[Block]:
    measures = "entropy_ppl", "top1_accuracy", "best_temperature", "best_temperature_ppl"
    yield Grid(
        ["model", "perplexity", "own perplexity", "top-1", "best T", "ppl at best T"],
        (
            [r["model"], number(r["ppl"], 2)]
            + [number(r[name], digits) for name, digits in zip(measures, (2, 4, 3, 2), strict=True)]
            for r in results
        ),
    )
    spread = "nll_std", "nll_median", "nll_p90", "nll_p99", "nll_p999", "nll_max"
    yield Grid(
        ["nats a token", "σ", "median", "90%", "99%", "99.9%", "max"],
        ([r["model"], *(number(r[name], 2) for name in spread)] for r in results),
    )
    needed = "tokens", "tokens_needed", "tokens_needed_iid"
    yield Grid(
        ["tokens", "scored", "needed for ±1%", "if they were independent"],
        ([r["model"], *("–" if r[n] is None else f"{r[n]:,}" for n in needed)] for r in results),
    )


def temperatures_grid(temperatures: Sequence[Row]) -> Grid:
    cells = (
        [f"{r['temperature']:g}", *interval(r, "ppl", 2), number(r["entropy_ppl"], 2)]
        for r in temperatures
    )
    return Grid(["temperature", "perplexity", "95% interval", "own perplexity"], cells)


def costliest_grid(tokens: Sequence[Row]) -> Grid:
    cells = (
        [
            row["document_id"],
            *map(repr, (row["text_before"][-_CHARS_BEFORE:], row["token"], row["top_token"])),
            number(row["nll"] / math.log(2), 1),
        ]
        for row in tokens[:_COSTLIEST]
    )
    return Grid(["document", "after", "costly token", "expected", "bits"], cells, 4, (0, 1))
