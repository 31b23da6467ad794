"""Builds the model that a job names, with its inputs and its loss."""

from .functions import as_module
from .loading import load_source
from .source import Batch, Source

__all__ = ["Batch", "Source", "as_module", "load_source"]
