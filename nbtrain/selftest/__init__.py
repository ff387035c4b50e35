"""Checks the device at hand against known answers."""

from nbtrain.selftest.runner import main

__all__ = ["main"]
