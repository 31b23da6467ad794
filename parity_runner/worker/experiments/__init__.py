"""What the judge can ask to have done to a suspect."""
