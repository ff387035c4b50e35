"""Starting, watching and ending a job's processes."""
