"""Writes the report of a large store, and times how long it takes to open and to answer.

python -m benchmarks.page [--evaluations N] [--documents N] [--store FOLDER]
"""

import argparse
import functools
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import ray_eval
from benchmarks.fleets import command, timed
from ray_eval.store.opening import open_store
from tests.support import browser
from tests.support.pages import check_comparison
from tests.support.stored import add_result

CORPORA, SERIES, DOMAINS = 5, 20, 8


def add(folder, documents, number):
    step, (run, corpus) = number // CORPORA // SERIES, divmod(number % (CORPORA * SERIES), CORPORA)
    base = np.random.default_rng(corpus).normal(3, 0.5, documents)
    losses = base + np.random.default_rng(number).normal(
        run / 100 + 1 / (step + 1), 0.02, documents
    )
    names = {"corpus": f"corpus-{corpus}", "corpus_fingerprint": str(corpus)}
    add_result(
        folder, f"run-{run}/step-{step}", losses, DOMAINS, series=f"run-{run}", step=step, **names
    )


def measured(folder):
    yield "writing the report", command("report", "--out", folder), "s", None
    file = folder / "report.html"
    size = file.stat().st_size / 1e6
    yield "its size", size, "MB", size < 15
    held = file.read_text().count('"losses/')
    yield "results that it can compare", held, "results", None
    opened = ray_eval.open(folder)
    best = opened.leaderboard.head(2).select("evaluation_id")
    first, second = opened.results.join(best, "evaluation_id").collect().to_dicts()
    for launch in [browser.chromium, *[browser.firefox] * bool(browser.FIREFOX)]:
        with launch() as page:
            for view in "summary", "models", "compare":
                opening = functools.partial(page.open, file, view=view)
                seconds = statistics.median(timed(opening) for _ in range(3))
                yield f"opening at {view} in {launch.__name__}", seconds, "s", seconds < 3
            check_comparison(page, folder, first, second, rel=1e-5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--evaluations", type=int, default=2000)
    parser.add_argument("--documents", type=int, default=800)
    parser.add_argument("--store", type=Path, help="Keep it here, and use it again.")
    given, misses = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = (given.store or Path(scratch)).absolute()
        if not open_store(str(folder), writes=True).finished():
            with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
                adding = functools.partial(add, folder, given.documents)
                list(pool.map(adding, range(given.evaluations), chunksize=50))
        for what, value, unit, holds in measured(folder):
            print(f"{what}: {value:,.4g} {unit}{' MISSED' * (holds is False)}", flush=True)
            misses += holds is False
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
