"""Reads the event log, decides what a step is, and writes the rows. Nothing here touches torch."""
