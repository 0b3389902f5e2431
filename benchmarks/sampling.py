"""What stopping early saves, and how often it is right. See docs/sampling.md."""

import argparse
import itertools
import math
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import ray_eval
from benchmarks.replay import Documents, to_precision, to_verdict, whole_verdict
from benchmarks.series import BITS, SAVED, job_in, make_series
from benchmarks.table import Table
from ray_eval.store.forgetting import forget
from ray_eval.store.opening import open_store

STEPS = [f"step-{step}" for step in SAVED]
COVERAGE, TENTH, FALSE_PASSES, GROWN = 0.94, 0.1, 0.05, 0.06
TO_PASS = 0.4  # of these 5,000 documents, since a pass must guard against rare damage


def read(folder):
    """The documents, each checkpoint's losses, and each candidate's sums against the last."""
    store, losses, candidates = ray_eval.open(folder / "whole"), {}, {}
    for model, key in store.results.select("model", "evaluation_id").collect().rows():
        rows = store.documents.filter(evaluation_id=key).collect()
        losses[model] = rows["nll"].to_numpy()
    for name, key in store.comparisons.select("candidate", "comparison_id").collect().rows():
        spans = store.comparison_spans.filter(comparison_id=key).collect()
        sums = pl.col("tokens", "bytes", "flips", "nll", "reference_nll", "dp_squared").sum()
        by_document = spans.group_by("document", maintain_order=True).agg(
            sums, kld=pl.sum("kld_sum")
        )
        candidates[name] = by_document.with_columns(reference_bytes="bytes")
    domains = np.unique_inverse(rows["domain"].to_numpy())[1]
    documents = Documents(rows["tokens"].to_numpy(), rows["bytes"].to_numpy(), domains)
    return documents, losses, candidates


def corpora_of(documents):
    """The real one and harder ones, each with what a document's loss is multiplied by."""
    draw, count = np.random.default_rng(0), len(documents.tokens)
    longer = 1 + draw.pareto(1.5, count).astype(int)
    is_hard = draw.permutation(count) < count // 100
    tokens, sizes, harder = documents.tokens * longer, documents.sizes * longer, 1 + 9 * is_hard
    named = np.where(is_hard, documents.domains.max() + 1, documents.domains)
    return {
        "As it is": (documents, 1, 1),
        "Heavy-tailed lengths": (Documents(tokens, sizes, documents.domains), longer, 1),
        "The same, and a hard domain of 1%": (Documents(tokens, sizes, named), longer, harder),
        "The same, with no label on it": (
            Documents(tokens, sizes, documents.domains),
            longer,
            harder,
        ),
    }


def coverage(documents, losses, orders):
    headers = "corpus", "control variate", "precision", "bounds hold", "as near as asked"
    table = Table(*headers, "tokens scored", "target")
    nll, earlier = losses[STEPS[-1]], losses[STEPS[-2]]
    shuffled = np.random.default_rng(0).permutation(earlier)
    for name, (corpus, longer, harder) in corpora_of(documents).items():
        cases = [("None", [], 0.1), ("None", [], 0.02)]
        cases += [("The step before", [earlier * longer * harder], 0.005)]
        if np.any(harder > 1):
            cases += [("The step before, not yet hard", [earlier * longer], 0.02)]
        else:
            cases += [("Shuffled losses", [shuffled * longer], 0.02)]
        for control, controls, precision in cases:
            known = corpus, nll * longer * harder, controls, precision
            holds, near, share, _ = np.mean([to_precision(*known, seed) for seed in orders], 0)
            shares = (f"{one:.1%}" for one in (holds, near, share))
            verdict = table.verdict("94%", min(holds, near) >= COVERAGE)
            table.add(name, control, f"{precision:.1%}", *shares, verdict)
    return table


def nights(documents, losses, orders):
    table = Table(
        "checkpoint", "perplexity", "control variate", "bounds hold", "tokens scored", "target"
    )
    for before, step in [*itertools.pairwise(STEPS), (STEPS[0], STEPS[-1]), (None, STEPS[-1])]:
        known = documents, losses[step], [losses[before]] if before else [], 0.005
        holds, _, share, _ = np.mean([to_precision(*known, seed) for seed in orders], 0)
        is_night = (before, step) in itertools.pairwise(STEPS)
        verdict = table.verdict("10%", share <= TENTH and holds >= COVERAGE) if is_night else ""
        ppl = math.exp(losses[step].sum() / documents.tokens.sum())
        table.add(step, f"{ppl:.2f}", before or "None", f"{holds:.1%}", f"{share:.1%}", verdict)
    return table


def gates(documents, candidates, orders):
    table = Table("candidate", "limits", "pass if whole", "pass", "fail", "tokens scored", "target")

    def add(name, limits, gate, corpora):
        found = [
            (*to_verdict(*corpus, gate, seed), whole_verdict(corpus[1], gate) == "pass")
            for seed, corpus in zip(orders, corpora, strict=False)
        ]
        verdicts, shares, whole = zip(*found, strict=True)
        passes, fails = (verdicts.count(one) / len(verdicts) for one in ("pass", "fail"))
        if limits == "The defaults":
            most = TO_PASS if passes else TENTH
            is_met = np.mean(shares) <= most and 1 in (passes, fails)
            verdict = table.verdict(f"{most:.0%} scored", is_met)
        else:
            verdict = table.verdict("5% pass", passes <= FALSE_PASSES)
        cells = (f"{one:.1%}" for one in (np.mean(whole), passes, fails, np.mean(shares)))
        table.add(name, limits, *cells, verdict)

    for name, spans in sorted(candidates.items(), reverse=True):
        gate = ray_eval.Gate(reference="r")
        add(name, "The defaults", gate, itertools.repeat((documents, spans)))

    # A verdict is about the source, so each order also draws its own corpus from these documents.
    spans = candidates[f"{BITS[-1]}-bit"]
    harder = corpora_of(documents)["The same, with no label on it"][2]
    for name, own in (
        ("", spans),
        (", 1% harmed tenfold", spans.with_columns(pl.col("kld") * harder)),
    ):
        mean = own.select(pl.col("nll", "reference_nll", "kld", "flips").sum() / pl.sum("tokens"))
        nll, reference, kld, flips = mean.row(0)
        limits = {
            "max_kld": kld,
            "max_ppl_ratio": math.exp(nll - reference),
            "min_top1_agreement": 1 - flips,
        }
        for key in list(limits)[: 1 if name else None]:
            gate = ray_eval.Gate(reference="r", **dict.fromkeys(limits) | {key: limits[key]})
            corpora = (resampled(documents, own, seed) for seed in orders)
            add(f"{BITS[-1]}-bit{name}", f"`{key}` at its true value", gate, corpora)
    return table


def resampled(documents, spans, seed):
    rows = np.random.default_rng(seed).integers(len(spans), size=len(spans))
    drawn = Documents(*(column[rows] for column in vars(documents).values()))
    return drawn, spans[rows].with_columns(document=np.arange(len(rows)))


def real_jobs(folder, scratch):
    """The commands themselves, with the model, at seed 0."""
    table = Table("job", "answer", "whole", "tokens scored", "target")
    store = ray_eval.open(folder / "whole")
    whole = store.results.filter(model=STEPS[-1]).collect().row(0, named=True)

    def share(out):
        return ray_eval.open(out).runs.sort("started_at").collect()["tokens"][-1] / whole["tokens"]

    night = job_in(folder, STEPS[-1]) | {"out": scratch / "night"}
    shutil.copytree(folder / "whole", night["out"], ignore=shutil.ignore_patterns("cache", "sums"))
    for name in STEPS[-1], *(f"{bits}-bit" for bits in BITS):
        forget(open_store(str(night["out"])), name, dry_run=False)
    night["corpora"] |= {"precision": 0.005}
    (row,) = ray_eval.run(night | {"watch": {"baseline": STEPS[-2]}}).to_dicts()
    answer = f"{row['ppl']:.2f} ({row['ppl_corpus_low']:.2f}–{row['ppl_corpus_high']:.2f})"
    verdict = table.verdict("10%", (scored := share(night["out"])) <= TENTH)
    table.add("The last step to 0.5%", answer, f"{whole['ppl']:.2f}", f"{scored:.1%}", verdict)

    verdicts = dict(store.comparisons.select("candidate", "verdict").collect().rows())
    gate = {"reference": folder / STEPS[-1], "early_stop": True}
    rows = ray_eval.gate(job_in(folder, *verdicts) | {"gate": gate, "out": scratch / "gate"})
    scored = share(scratch / "gate") / (len(verdicts) + 1)
    answers = (", ".join(some) for some in (rows["verdict"], map(verdicts.get, rows["candidate"])))
    table.add("The gate", *answers, f"{scored:.1%}", table.verdict("40%", scored <= TO_PASS))

    # Every 21st document is new.
    growing = job_in(folder, STEPS[-1]) | {"out": scratch / "growing"}
    lines = (folder / "held-out.jsonl").read_text().splitlines(keepends=True)
    growing["corpora"]["source"] = source = scratch / "growing.jsonl"
    for some in [line for n, line in enumerate(lines) if n % 21], lines:
        source.write_text("".join(some))
        (row,) = ray_eval.run(growing).to_dicts()
    scored = share(growing["out"])
    verdict = table.verdict("6%", scored <= GROWN and abs(row["ppl"] / whole["ppl"] - 1) <= 1e-6)
    answers = (f"{one['ppl']:.6f}" for one in (row, whole))
    table.add("A corpus that grew by 5%", *answers, f"{scored:.1%}", verdict)
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--folder", type=Path, default=Path(".tools/series"))
    parser.add_argument("--orders", type=int, default=1000)
    given = parser.parse_args()
    make_series(given.corpora, given.folder)
    (documents, losses, candidates), orders = read(given.folder), range(given.orders)
    with tempfile.TemporaryDirectory() as scratch:
        tables = [
            coverage(documents, losses, orders),
            nights(documents, losses, orders),
            gates(documents, candidates, orders),
            real_jobs(given.folder, Path(scratch)),
        ]
    print(*tables, sep="\n")
    sys.exit(any(table.misses for table in tables))


if __name__ == "__main__":
    main()
