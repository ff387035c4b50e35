"""The deep dives: probes that measure a few steps in detail, one dive at a time."""
