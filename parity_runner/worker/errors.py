"""The error for a job that cannot run as asked."""


class SetupError(Exception):
    """The user's set-up cannot run. The message names the cause, and is shown without a traceback."""
