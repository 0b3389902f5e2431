"""The HTML report: one file with no script, which asks for nothing from anywhere."""
