"""Pairing by value: which of another side's arrays holds which of ours, where names say nothing."""
