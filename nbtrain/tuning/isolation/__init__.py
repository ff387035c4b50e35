"""Keeps a trial away from the user's files and experiment trackers."""
