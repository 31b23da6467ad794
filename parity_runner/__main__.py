"""The command line. Imports are late, so that help and bad input are answered at once."""

import signal
import sys
from collections.abc import Sequence

from .config.validate import ConfigError

NO_ANSWER = 2
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # CI systems and schedulers cancel with SIGTERM: keep what has finished, as for Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if words[:1] in (["report"], ["diff"]):
            from .cli import stored

            return stored.main(words)
        from .cli import command

        return command.main(words)
    except (ConfigError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return NO_ANSWER
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except Exception:  # a fault of ours: Python's own status for it, 1, would read as a mismatch
        sys.excepthook(*sys.exc_info())
        return NO_ANSWER


if __name__ == "__main__":
    sys.exit(main())
