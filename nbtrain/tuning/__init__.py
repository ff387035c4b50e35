"""Trying settings in other processes."""
