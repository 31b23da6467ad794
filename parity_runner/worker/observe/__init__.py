"""Watching a step's modules, ops and gradients, and telling a listener of them."""
