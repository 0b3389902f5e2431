"""What a run adds for those who repeat it: a record, regressions and a summary."""
