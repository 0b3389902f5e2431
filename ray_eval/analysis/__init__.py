"""Reads stored tables: comparisons, queries, verdicts and regressions. Nothing is scored."""
