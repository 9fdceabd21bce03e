"""Background planning: agents that improve a table of action values one update at a time."""
