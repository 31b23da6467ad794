"""All code that touches tensors. It runs on Python 3.7 with torch 1.0 and later.

It may import only the standard library, torch, numpy and (by relative imports) itself, since it is
loaded into interpreters where nothing of ours is installed.
"""
