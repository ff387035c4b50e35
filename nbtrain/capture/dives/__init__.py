"""The deep dives: probes that look closely at a few steps, and take turns at it."""
