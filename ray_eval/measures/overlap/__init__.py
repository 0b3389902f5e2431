"""Checks whether a test set is really held out."""
