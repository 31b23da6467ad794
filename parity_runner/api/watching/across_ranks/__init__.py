"""`watch` for a model that several ranks hold: all record the step, and one device is held against it."""
