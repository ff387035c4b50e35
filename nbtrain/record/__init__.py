"""A run's tables and its format on disk. Nothing here needs torch."""
