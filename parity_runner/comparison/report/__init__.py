"""A comparison's result, in words and in rows."""
