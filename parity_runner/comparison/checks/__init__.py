"""The checks of a comparison. Each returns what it found, and changes nothing else."""
