"""Ways to show the tables. A view reads nothing else."""
