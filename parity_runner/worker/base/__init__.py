"""Tools for tensors, files and devices that know nothing of models."""
