"""Finding where the batch lies, by running a model whole and in parts.

The search only chooses how to split and join. Whether the results then agree is judged as for any rewrite.
"""
