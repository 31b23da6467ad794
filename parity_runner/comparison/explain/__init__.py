"""From a fault to its culprit: the name, the op, the pattern and a script."""
