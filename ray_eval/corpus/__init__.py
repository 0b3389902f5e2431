"""Files become documents, and documents become parts of a tokenized corpus."""
