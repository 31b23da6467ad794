"""Holding a model's own generate() against plain passes over the tokens that it chose."""
