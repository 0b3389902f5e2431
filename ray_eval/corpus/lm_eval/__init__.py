"""Tasks of lm-evaluation-harness, whose own code writes the prompts and gives the metrics."""
