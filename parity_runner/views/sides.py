"""What a run compared: its title, and how its two sides differ."""

import os

from ..wording import NOTHING, one_line
from .run import Run

# A side's set-up is named by its device and dtype, and by whichever of these is not as usual.
_USUAL = {
    "autocast": "null",
    "execution": "eager",
    "memory_format": "contiguous",
    "mkldnn": "true",
    "micro_batches": "1",
    "ranks": "1",
    "parallel": "null",
}
_USUAL_INPUT = {"input_scale": "1.0", "input_layout": "as_given", "gradient_layout": "as_given"}
_VERSION_KEYS = ("torch", "python", "torchvision", "timm", "transformers", "numpy", "cuda", "cudnn")
_NAMES_OF_A_MODEL = ("model.path", "model.name", "model._target_")


def title(run: Run) -> str:
    """For example `resnet18, batch 4: cuda float32 against cpu float64`."""
    text = run.row["model"] or "run"
    if run.row["batch_size"] is not None:
        text += f", batch {run.row['batch_size']}"
    if run.config.get("mode") == "eval" and not run.generates:
        text += ", eval"
    if run.generates:
        text += f", generate.tokens={run.config['generate.tokens']}"
    for key, usual in _USUAL_INPUT.items():
        if run.config.get(key, usual) != usual:
            text += f", {key}={run.config[key]}"
    optimizer = run.config.get("optimizer.name", "none")
    if run.config.get("steps", "1") != "1":
        text += f", {run.config['steps']} steps"
    if optimizer not in ("none", "null"):
        text += f", optimizer={run.config.get('optimizer._target_') if optimizer == 'target' else optimizer}"
    sides = filter(None, [_setup(run, ""), _setup(run, "reference.")])
    return one_line(": ".join(filter(None, [text, " against ".join(sides)])))


def environment_rows(run: Run) -> list[tuple[str, str, str]]:
    """Each key, with the candidate's value and the reference's; then the set-up keys that differ."""
    candidate, reference = run.environments
    rows = {key: (candidate.get(key, NOTHING), reference.get(key, NOTHING)) for key in candidate | reference}
    rows = _model_differences(run) | rows
    for key, value in run.config.items():
        theirs = run.config.get(f"reference.{key}", value)
        # The environment already has the switches, with their real values.
        is_inherited = key.startswith("optimizer.") and theirs == "null"
        if theirs != value and not (key.startswith("determinism.") or is_inherited):
            rows.setdefault(key, (value, theirs))
    return [(key, *values) for key, values in rows.items()]


def version_differences(run: Run) -> list[str]:
    """A library that only one side uses, as cuDNN in a run against the CPU, is no difference of version."""
    candidate, reference = run.environments
    pairs = {key: (candidate.get(key, "null"), reference.get(key, "null")) for key in _VERSION_KEYS}
    return [f"{key} {a} against {b}" for key, (a, b) in pairs.items() if a != b and "null" not in (a, b)]


def _setup(run: Run, prefix: str) -> str:
    words = [run.config.get(prefix + key) or run.row.get(prefix + key) for key in ("device", "dtype")]
    releases = [each.get("torch", "").partition("+")[0] for each in run.environments]
    if all(releases) and releases[0] != releases[1]:
        words.append(f"torch {releases[bool(prefix)]}")
    for key, usual in _USUAL.items():
        value = run.config.get(prefix + key, usual)
        if value != usual:
            words.append(f"{key}={value}")
    for key, values in _model_differences(run).items():
        value = values[bool(prefix)]
        # The title begins with the candidate's name.
        if value != NOTHING and key != "model.source" and (prefix or key not in _NAMES_OF_A_MODEL):
            words.append(one_line(_shown(key, value), 60))
    return " ".join(filter(None, words))


def _shown(key: str, value: str) -> str:
    if key in _NAMES_OF_A_MODEL:
        return os.path.basename(value) if key == "model.path" else value
    return f"{key.removeprefix('model.').removeprefix('args.')}={value}"


def _model_differences(run: Run) -> dict[str, tuple[str, str]]:
    """The candidate's value and the reference's, for each key in which two implementations differ."""
    if "reference.model.source" not in run.config:
        return {}
    keys = dict.fromkeys(key.removeprefix("reference.") for key in run.config)
    given = {key: value for key, value in run.config.items() if value != "null"}
    pairs = {
        key: (given.get(key, NOTHING), given.get(f"reference.{key}", NOTHING))
        for key in keys
        if key.startswith("model.") and not key.startswith("model.rename.")
    }
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
