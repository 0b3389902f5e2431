"""Losses become sums, and sums become estimates."""
