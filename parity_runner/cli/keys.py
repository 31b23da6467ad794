"""The keys that the command line and config files accept, and their types."""

import dataclasses
import typing
from dataclasses import dataclass, field
from typing import Any

from ..config.catalog import PRESETS, torchvision_models
from ..config.validate import ConfigError, suggestion
from ..worker.protocol.schema import Job

# Each key that picks a preset, as the user writes it and as Hydra does.
GROUPS = {
    **{
        name: name
        for name in ("model", "data", "determinism", "tolerance", "optimizer", "experiment", "launcher")
    },
    "reference.model": "model@reference.model",
    "reference.optimizer": "optimizer@reference.optimizer",
    "reference.determinism": "determinism@reference.determinism",
}
# `reference.model` is null by default, so Hydra cannot set its keys. This empty preset makes it a section.
BLANK_MODEL = "_blank_"


@dataclass
class Config(Job):
    """A job's keys, and those that steer a sweep."""

    devices: list[str] = field(default_factory=list)  # dealt to the jobs in turn, in place of `device`
    one_at_a_time: list[str] = field(default_factory=list)  # swept keys that are not combined with each other
    resume: str | None = None  # an earlier sweep's folder, or true for the latest


@dataclass(frozen=True)
class ConfigKey:
    type: Any
    optional: bool = False

    @property
    def is_list(self) -> bool:
        return typing.get_origin(self.type) is list

    @property
    def is_section(self) -> bool:
        return dataclasses.is_dataclass(self.type) or typing.get_origin(self.type) is dict


def _keys_of(section: Any, prefix: str = "") -> dict[str, ConfigKey]:
    keys = {}
    for name, hint in typing.get_type_hints(section).items():
        optional = type(None) in typing.get_args(hint)
        kind = typing.get_args(hint)[0] if optional else hint
        # The schema must run on Python 3.7, and its `List[str]` does not equal `list[str]`.
        key = ConfigKey(list[str] if typing.get_args(kind) == (str,) else kind, optional)
        keys[prefix + name] = key
        if dataclasses.is_dataclass(key.type):
            keys |= _keys_of(key.type, f"{prefix}{name}.")
    return keys


KEYS = _keys_of(Config) | {
    "experiment": ConfigKey(str, optional=True),
    "launcher": ConfigKey(str, optional=True),
}


def is_free_form(name: str) -> bool:
    """Whether the name lies inside a map or list whose entries the user names, as in model.args.width."""
    parts = name.split(".")
    parents = (KEYS.get(".".join(parts[:length])) for length in range(1, len(parts)))
    return any(parent and typing.get_origin(parent.type) in (dict, list) for parent in parents)


def lookup(name: str) -> ConfigKey:
    if name in KEYS:
        return KEYS[name]
    if name.removeprefix("reference.") in KEYS:
        shared = name.removeprefix("reference.")
        raise ConfigError(f"There is no key {name}: {shared} holds for both sides.")
    nested = [key for key in KEYS if key.endswith(f".{name}")]
    hint = f"Did you mean {min(nested, key=len)}?" if nested else suggestion(name, KEYS)
    raise ConfigError(f"There is no key {name}. {hint}")


def presets(group: str) -> list[str]:
    """The built-in choices of a group."""
    names = {file.stem for file in (PRESETS / group).glob("*.yaml")}
    return sorted(names.union(torchvision_models()) if group == "model" else names)


def preset_name(key: str, word: str) -> str:
    """ResNet18 is resnet18. A name that is not built in stays, as it may be the user's own file."""
    spelt = word.lower().replace("-", "_")
    return spelt if spelt != word and spelt in presets(key.removeprefix("reference.")) else word
