"""A trace's folder: its parts, and the manifest that lets it be trusted elsewhere."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from .codec import decoded, encoded
from .errors import SetupError
from .migrations import migrate_summary
from .records import Description, Loaded, Origin, Runs, TraceSummary

FORMAT_VERSION = 3

WORKLOAD, LAYERS, WHOLE, OWN, PLAIN = "workload", "layers", "whole", "own", "plain"
UPDATE = "update"  # the optimizer's step, and the state that the next step starts from
STEPS = "steps"  # holds a trace for each step after the first
VARIATION, MASKS, PROBE, DROPOUTS = "variation", "masks", "probe", "dropouts"  # stages with no recording
RECOMPUTATION, DRAWS, SCATTER = "recomputation", "draws", "scatter"  # nor have these
GOING_ON = "going_on"  # the stage that records the layers again, past the ops that fail
LOST = "lost"  # among a trace's failures, the one that ended its worker or broke its device
CAPTURE, EXPERIMENTS, MANIFEST = "capture.json", "experiments.json", "manifest.json"
TENSORS, INDEX = "tensors.bin", "index.jsonl"  # the files of one recording
PARTS = (WORKLOAD, LAYERS, WHOLE, OWN, PLAIN, UPDATE, STEPS, CAPTURE, EXPERIMENTS)
_ENDINGS = (".bin", ".json", ".jsonl")


def folder_of_step(folder: str, step: int) -> str:
    return folder if step == 1 else os.path.join(folder, STEPS, str(step))


def write_empty(recording: Path) -> None:
    """A recording of a pass that stored nothing."""
    recording.mkdir(parents=True, exist_ok=True)
    for name in (TENSORS, INDEX):
        (recording / name).write_bytes(b"")


def load_summary(folder: str) -> TraceSummary:
    with open(os.path.join(folder, CAPTURE)) as file:
        flat = json.load(file)
    migrate_summary(flat, Path(folder, WORKLOAD, INDEX))
    return TraceSummary(
        decoded(Origin, flat), decoded(Description, flat), decoded(Loaded, flat), decoded(Runs, flat)
    )


def save_summary(folder: str, summary: TraceSummary) -> None:
    path = os.path.join(folder, CAPTURE)
    with open(path + ".part", "w") as file:
        file.write(encoded({name: value for part in summary for name, value in vars(part).items()}))
    os.replace(path + ".part", path)


def _checksums(folder: str) -> dict[str, dict[str, Any]]:
    paths = [path for part in PARTS for path in (Path(folder, part), *sorted(Path(folder, part).rglob("*")))]
    files = [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    # File managers and archivers leave files of their own, such as .DS_Store, which nothing here reads.
    files = [name for name in files if name.endswith(_ENDINGS) and not os.path.basename(name).startswith(".")]
    sums = {}
    for name in files:
        digest = hashlib.sha256()
        with open(os.path.join(folder, name), "rb") as file:
            for block in iter(lambda: file.read(1 << 22), b""):
                digest.update(block)
            sums[name] = {"bytes": file.tell(), "sha256": digest.hexdigest()}
    return sums


def seal(folder: str) -> None:
    """Write the manifest. It comes last, so a trace that has one is whole."""
    manifest = {
        "format": "parity_runner trace",
        "format_version": FORMAT_VERSION,
        "files": _checksums(folder),
    }
    with open(os.path.join(folder, MANIFEST), "w") as file:
        json.dump(manifest, file, indent=1)


def verify(folder: str) -> None:
    if not os.path.isdir(folder):
        raise SetupError(f"There is no trace at {folder}.")
    try:
        with open(os.path.join(folder, MANIFEST)) as file:
            manifest = json.load(file)
        version = int(manifest["format_version"])
        listed = dict(manifest["files"]) if version <= FORMAT_VERSION else {}
    except FileNotFoundError:
        raise SetupError(
            f"{folder} has no {MANIFEST}: it is not a trace, or its recording never finished."
        ) from None
    except (ValueError, KeyError, TypeError):
        raise SetupError(f"The trace at {folder} is damaged: its {MANIFEST} cannot be read.") from None
    if version > FORMAT_VERSION:
        raise SetupError(
            f"The trace at {folder} is too new: it has format {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade parity_runner."
        )
    found = _checksums(folder)
    for name in sorted({*listed, *found, CAPTURE}):
        if name not in found:
            raise SetupError(f"The trace at {folder} is incomplete: {name} is missing.")
        if name in listed and found[name]["bytes"] < listed[name].get("bytes", 0):
            raise SetupError(
                f"The trace at {folder} is truncated: {name} is shorter than when it was recorded."
            )
        if found[name] != listed.get(name):
            raise SetupError(f"The trace at {folder} was altered: {name} does not match its checksum.")
