"""Notes on the patterns in a job that match nothing, which are mostly misspelt."""

import difflib
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from ...judge.combine import Judged
from ...judge.policy import matches
from ...worker.protocol.records import Description
from ...worker.protocol.schema import Job
from ..pairing.names import unwrapped


def on_unused_patterns(
    job: Job, candidate: Description, reference: Description, judged: Sequence[Judged]
) -> list[str]:
    modules = candidate.modules
    checked = [item.key.name.rpartition(".")[0] for item in judged if item.role == "derivative"]
    functions = [spelling for name in checked for spelling in (name, name.replace(".", "::"))]
    rename = job.reference.model.rename if job.reference.model else {}
    renamed = [name for value in rename.values() for name in ([value] if isinstance(value, str) else value)]
    return [
        *_unused("keep", job.keep, modules, fnmatchcase),
        *_unused("tolerance.exempt", job.tolerance.exempt, modules, matches),
        *_unused("tolerance.overrides", [each.module for each in job.tolerance.overrides], modules, matches),
        *_unused("derivatives_exempt", job.derivatives_exempt, modules + functions, fnmatchcase),
        *_unused("reference.model.rename", rename, _names_in(candidate), _is_name_of),
        *_unused("reference.model.rename", renamed, _names_in(reference), _is_name_of),
    ]


def _names_in(side: Description) -> list[str]:
    return [*side.modules, *side.state]


def _is_name_of(name: str, given: str) -> bool:
    return given in (name, unwrapped(name))


def _unused(
    key: str, patterns: Iterable[str], names: Sequence[str], fits: Callable[[str, str], bool]
) -> list[str]:
    notes = []
    for pattern in patterns:
        if not any(fits(name, pattern) for name in names):
            nearest = difflib.get_close_matches(pattern, list(filter(None, names)), n=1, cutoff=0)
            notes.append(
                f"`{pattern}` in {key} matches nothing." + "".join(f" The nearest is `{n}`." for n in nearest)
            )
    return notes
