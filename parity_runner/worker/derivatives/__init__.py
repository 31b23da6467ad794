"""Checking backward formulas against finite differences."""
