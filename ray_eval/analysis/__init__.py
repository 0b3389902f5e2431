"""Reads stored tables: comparisons, leaderboards, queries and regressions. Nothing is scored."""
