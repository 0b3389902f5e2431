"""Reads what a store holds of its runs, for the page, `show` and later runs."""
