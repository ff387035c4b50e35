"""Summaries, findings and comparisons: pure functions of a record."""
