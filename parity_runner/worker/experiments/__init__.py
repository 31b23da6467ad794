"""Experiments on one module call, run when the judge asks for them."""
