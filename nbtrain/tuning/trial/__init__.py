"""What runs in a trial's process: it changes, times and stops a training loop from outside."""
