"""Whether a test set is really held out."""
