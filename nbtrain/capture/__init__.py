"""The recorder, and a file for each probe that feeds it."""
