"""Sending a notebook's functions, classes and tensors to other processes, and results back."""
