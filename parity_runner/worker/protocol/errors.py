"""The errors that are no fault of the model's, nor of ours."""


class SetupError(Exception):
    """The user's set-up cannot run. The message names the cause, and is shown without a traceback."""


class NotRecorded(KeyError):
    """A recording lacks a tensor or a call, as one of a pass that stopped early does."""
