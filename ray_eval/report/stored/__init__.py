"""Reads what a store holds of its runs, for the page and for `show`."""
