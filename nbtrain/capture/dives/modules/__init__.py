"""The deep dive behind --modules."""
