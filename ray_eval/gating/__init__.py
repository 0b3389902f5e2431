"""Candidates are held against a reference, token by token, and given a verdict."""
