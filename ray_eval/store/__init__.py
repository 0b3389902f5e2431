"""Where results and checkpoints of progress are kept."""
