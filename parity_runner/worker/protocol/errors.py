"""Our own exceptions, and the shortening of long error messages."""

_KEPT_AT_EACH_END = 2000  # characters


class SetupError(Exception):
    """The user's set-up cannot run. The message names the cause, and is shown without a traceback."""


class NotRecorded(KeyError):
    """A recording lacks a tensor or a call, as one of a pass that stopped early does."""


class PassTooLong(Exception):
    """Ends a pass that has used up the moves that it was allowed."""


def without_the_middle(message: str) -> str:
    """Shorten a long message. A compiler's may hold a whole program, with the cause at its start or end."""
    kept = _KEPT_AT_EACH_END
    if len(message) <= 3 * kept:
        return message
    return f"{message[:kept]}\n[{len(message) - 2 * kept:,} characters left out]\n{message[-kept:]}"
