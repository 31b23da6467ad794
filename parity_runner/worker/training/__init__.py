"""Updating the weights, checking an update, and going on to the next step."""
