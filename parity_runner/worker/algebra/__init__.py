"""Linear algebra whose results are right in many ways, or depend on the dtype's epsilon."""
