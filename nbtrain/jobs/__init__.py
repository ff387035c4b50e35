"""Training on several processes: spawn, its engines, and sweep."""
