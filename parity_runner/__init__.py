"""Tell round-off from a bug when two PyTorch set-ups give different numbers."""
