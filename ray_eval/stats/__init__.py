"""Sums become estimates: intervals, paired tests and ranks."""
