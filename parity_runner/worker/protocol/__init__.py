"""What the driver and a worker say to each other, and what a trace holds.

This is all of the worker that the driver may import, so importing it must not import torch.
"""
