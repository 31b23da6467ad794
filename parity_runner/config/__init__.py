"""The typed description of a job, and the checks on it."""
