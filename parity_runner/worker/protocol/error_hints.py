"""Wording for a `SetupError`: the nearest valid choice, and where the user's own code failed."""

from __future__ import annotations

import difflib
import importlib
import re
import sys
import traceback
from contextlib import contextmanager
from types import ModuleType
from typing import Iterable, Iterator

from .errors import SetupError, without_the_middle

MOST_CHOICES_LISTED = 12
LACKS_DTYPE = re.compile(r"not implemented for '\w+'")  # torch's words for a kernel that lacks a dtype


def did_you_mean(name: object, choices: Iterable[str], likeness: float = 0.5) -> str:
    """A sentence to append to a message, or nothing where no choice is alike enough."""
    nearest = difflib.get_close_matches(str(name), list(choices), n=1, cutoff=likeness)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def unknown_choice(what: str, name: object, choices: Iterable[str]) -> SetupError:
    known = sorted(choices)
    if len(known) > MOST_CHOICES_LISTED:
        return SetupError(f"Unknown {what} {name!r}.{did_you_mean(name, known, likeness=0.0)}")
    return SetupError(f"Unknown {what} {name!r}.{did_you_mean(name, known)} Choose from: {', '.join(known)}.")


@contextmanager
def as_setup_error(what_failed: str, user_file: str | None = None) -> Iterator[None]:
    """Turns an error in code that is not ours into one message, with the last line run in `user_file`."""
    try:
        yield
    except SetupError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == user_file]
        text = without_the_middle(str(error).strip())
        place = f" ({user_file}, line {frames[-1].lineno})" if frames else ""
        if isinstance(error, SyntaxError) and error.filename:
            text, place = error.msg, f" ({error.filename}, line {error.lineno})"
        raise SetupError(f"{what_failed}{place}: {type(error).__name__}: {text}") from error


def require(module: str, needed_for: str, package: str | None = None) -> ModuleType:
    with as_setup_error(f"{needed_for} needs {module}, which failed to import"):
        try:
            return importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            raise SetupError(
                f"{needed_for} needs {module}, which is not installed for {sys.executable}. "
                f"Install it with: {sys.executable} -m pip install {package or module.split('.')[0]}"
            ) from error
