"""Starting worker processes, talking to them, and noticing when they die or hang."""
