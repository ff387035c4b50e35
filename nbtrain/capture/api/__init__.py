"""What users call inside a profile: step, steps, region, log and the media loggers."""
