"""The command line's flags, which are Hydra's, and its help."""

import argparse
import importlib.metadata
import textwrap
from pathlib import Path
from typing import NoReturn

from ..config.catalog import torchvision_models
from ..config.validate import ConfigError, suggestion
from .keys import GROUPS, KEYS, presets

_USAGE = """\
python -m parity_runner [-m] [FILE.yaml] [key=value ...]
       python -m parity_runner report FOLDER
       python -m parity_runner diff OLD_FOLDER NEW_FOLDER"""

_DESCRIPTION = """\
Runs one batch on two set-ups, and says whether the difference is round-off or a fault, and where.

  python -m parity_runner model=resnet18 device=cuda
  python -m parity_runner model=file model.path=my_model.py dtype=bfloat16
  python -m parity_runner -m model=mnist_cnn batch_size=1,4,16
  python -m parity_runner model=mnist_bn optimizer=adamw steps=20

Exit status: 0 for a pass, 1 for a finding, 2 for no answer."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See --help.")

    def format_help(self) -> str:
        return f"{super().format_help()}\n{_choices()}\n"


def parse(words: list[str]) -> argparse.Namespace:
    """Hydra's own parser refuses a flag between two overrides, and crashes on Python 3.14."""
    parser = _Parser(
        usage=_USAGE,
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("overrides", nargs="*", help=argparse.SUPPRESS)
    add("-m", "--multirun", action="store_true", help="run every combination of key=a,b,c")
    add("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config instead of running it")
    add("-p", "--package", metavar="KEY", help="with --cfg: only this part")
    add("--resolve", action="store_true", help="with --cfg: fill in the interpolations")
    add("-cn", "--config-name", metavar="NAME", help="your config file in that folder")
    add("-cd", "--config-dir", "-cp", "--config-path", type=Path, metavar="DIR", help="your config folder")
    add(
        "-i",
        "--info",
        nargs="?",
        const="all",
        choices=["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"],
        metavar="TOPIC",
        help="print how Hydra composed the config",
    )
    add("--version", action="store_true", help="print the version")
    arguments, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        flag = unknown[0].lstrip("-").partition("=")[0].replace("-", "_")
        hint = f"Keys take no dashes: {flag}=VALUE." if flag in KEYS else "See --help."
        raise ConfigError(f"There is no option {unknown[0]}. {hint}")
    arguments.file, arguments.folders = _user_config(arguments)
    return arguments


def version() -> str:
    return f"parity_runner {importlib.metadata.version('parity_runner')}"


def _user_config(arguments: argparse.Namespace) -> tuple[Path | None, list[Path]]:
    """The user's config file, taken out of the overrides, and the folders to search for presets."""
    folder = arguments.config_dir and arguments.config_dir.expanduser()
    if folder and not folder.is_dir():
        raise ConfigError(f"The config folder {folder} does not exist.")
    names = [word for word in arguments.overrides if _is_config_file(word)]
    arguments.overrides = [word for word in arguments.overrides if word not in names]
    files = [Path(name).expanduser() for name in names]
    if arguments.config_name:
        files.append(_named_file(arguments.config_name, folder))
    elif folder and not files and (folder / "config.yaml").is_file():
        files.append(folder / "config.yaml")
    if len(files) > 1:
        raise ConfigError(f"Give one config file, not both {files[0]} and {files[1]}.")
    if not files:
        return None, [folder] if folder else []
    return files[0], [folder or files[0].parent]


def _is_config_file(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml")) and ("=" not in word or Path(word).is_file())


def _named_file(name: str, folder: Path | None) -> Path:
    folder = folder or Path()
    for suffix in ("", ".yaml", ".yml"):
        if (folder / f"{name}{suffix}").is_file():
            return folder / f"{name}{suffix}"
    there = sorted(file.stem for file in folder.glob("*.y*ml"))
    hint = suggestion(name, there) if there else "It has no YAML files."
    raise ConfigError(f"There is no config file {name} in {folder.absolute()}. {hint}")


def _choices() -> str:
    ours = [name for name in presets("model") if name not in torchvision_models()]
    rows = {
        "model": ours,
        **{group: presets(group) for group in GROUPS if group != "model" and "." not in group},
        "torchvision": list(torchvision_models()),
        "keys": [
            name for name, key in KEYS.items() if not name.startswith("reference") and not key.is_section
        ],
    }
    lines = [
        textwrap.fill(", ".join(words), 100, initial_indent=f"  {name:<13}", subsequent_indent=" " * 15)
        for name, words in rows.items()
    ]
    return "\n".join(
        [
            "presets (model= also takes torchvision's names):",
            *lines,
            "",
            "Keys that describe a set-up exist again under `reference.`, such as reference.dtype.",
            "`--cfg job` prints every key with its value; docs/configuration.md explains them.",
        ]
    )
