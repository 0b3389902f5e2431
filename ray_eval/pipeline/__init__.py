"""Whole jobs, from their description to their results. Start reading at run.py."""
