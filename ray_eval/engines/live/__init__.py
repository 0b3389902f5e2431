"""Scores a training loop's module in place."""
