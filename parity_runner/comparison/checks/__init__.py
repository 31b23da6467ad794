"""The checks of a comparison. Each takes a `Step` and yields `Findings`; `plan.py` has their order."""
