"""Writes the HTML report: one file, which requests nothing from anywhere."""
