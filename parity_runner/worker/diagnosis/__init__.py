"""Once a call is known to be wrong: its op, the error's pattern, and a reproducer's data."""
