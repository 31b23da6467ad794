"""Putting a model on its device, and running one step of it."""
