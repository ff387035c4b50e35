"""Loading and describing configs."""
