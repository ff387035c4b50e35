"""The report, as text and as HTML. `sections` lists its content."""
