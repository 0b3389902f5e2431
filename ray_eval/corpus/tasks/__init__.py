"""Corpora of questions. A question is a document, of which the right answer is scored."""
