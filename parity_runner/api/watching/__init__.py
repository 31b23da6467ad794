"""Checking steps inside a training loop that the user already has."""
