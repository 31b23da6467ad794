"""The sides of a job: their workers, their traces and their failures."""
