"""Trying settings in other processes: `tune` on unchanged code, and `sweep` on a grid."""
