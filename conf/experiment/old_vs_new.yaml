# @package _global_
# Another torch release against this one, both in float32. Add python=OLD_ENVIRONMENT, or
# -m python=A,B,C to see at which release a layer changed.
python: ${required:}
reference:
  dtype: float32
