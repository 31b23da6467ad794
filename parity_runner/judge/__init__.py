"""From evidence to verdicts: pure functions of numbers."""
