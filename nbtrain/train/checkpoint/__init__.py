"""Saving, resuming and reading weights."""
