"""The driver's part of one job: it asks workers for evidence, and the judge what that means."""
