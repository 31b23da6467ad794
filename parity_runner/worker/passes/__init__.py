"""The passes over a model: recording, replaying and running freely."""
