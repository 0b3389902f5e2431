"""The Markdown table that a benchmark prints, and the targets that it missed."""

import math
import statistics
import sys


def spread(values, form=".2f"):
    """The median, and the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}}–{max(values):{form}})"


def alternated(round_number, *turns):
    return turns[::-1] if round_number % 2 else turns


def check_alike(name, perplexities, tolerance):
    if not math.isclose(min(perplexities), max(perplexities), rel_tol=tolerance):
        sys.exit(f"{name}: the perplexities differ: {sorted(perplexities)}")


class Table:
    def __init__(self, *headers):
        self.lines, self.misses = [], 0
        self.add(*headers)
        self.add(*["---"] * len(headers))

    def add(self, *cells):
        self.lines.append(f"| {' | '.join(cells)} |")
        print(self.lines[-1], file=sys.stderr, flush=True)

    def verdict(self, target, holds):
        self.misses += not holds
        return target if holds else f"{target}, missed"

    def __str__(self):
        return "\n".join(self.lines) + "\n"
