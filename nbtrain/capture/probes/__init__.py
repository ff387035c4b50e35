"""The probes: each patches one part of torch and appends what it sees to the event log."""
