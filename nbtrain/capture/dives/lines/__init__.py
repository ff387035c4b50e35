"""The deep dive behind --lines."""
