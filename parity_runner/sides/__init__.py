"""The set-ups of a job, each in a worker of its own."""
