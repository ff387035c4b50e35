"""Speed targets, each a ratio measured side by side. Run them with `python -m benchmarks [SUBJECT ...]`."""
