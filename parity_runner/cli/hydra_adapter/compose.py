"""Sets Hydra up, composes configs, and rewords its errors for someone who does not know Hydra."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from ...config.validate import ConfigError, suggestion
from ...worker.protocol.schema import Job, Model
from .. import yaml_file
from ..keys import GROUPS, KEYS, PRESETS, Config, lookup
from .sources import BASE_CONFIG, Presets, UserFolder

_USER_CONFIG = "user_file"
_REQUIRED = "a value is required"
_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false"}


class Composer:
    def __init__(self, file: Path | None = None, folders: Sequence[Path] = ()) -> None:
        version.setbase("1.3")
        GlobalHydra.instance().clear()
        Plugins.instance().register(UserFolder)
        Plugins.instance().register(Presets)
        OmegaConf.register_new_resolver("count", _count, replace=True)
        OmegaConf.register_new_resolver("required", _required, replace=True)
        ConfigStore.instance().store("schema", Config)
        self.file = {} if file is None else yaml_file.parse(yaml_file.read_text(file), file)
        if file is not None and not self.file:  # else a failed export would pass, as resnet18 on the CPU
            raise ConfigError(f"{file} sets no keys.")
        self.name = BASE_CONFIG if file is None else _store_user_file(self.file)

        search_path = create_config_search_path(f"presets://{PRESETS}")
        assert isinstance(search_path, ConfigSearchPathImpl)
        for folder in folders:
            search_path.prepend("user", f"user://{folder.absolute()}", SearchPathQuery(provider="main"))
        self.hydra = Hydra.create_main_hydra2("parity_runner", search_path)

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        """An override that sweeps must have been given one of its values."""
        with plain_errors():
            return self.hydra.compose_config(self.name, list(overrides), RunMode.RUN)

    def chosen_presets(self, overrides: Sequence[str]) -> dict[str, str | None]:
        defaults = self.hydra.config_loader.compute_defaults_list(self.name, list(overrides), RunMode.RUN)
        return dict(defaults.overrides.known_choices)

    def file_sets(self, name: str) -> bool:
        """Whether the user's file gives the key one value, which then replaces a preset's sweep over it."""
        choices = [
            group for entry in self.file.get("defaults", []) if isinstance(entry, dict) for group in entry
        ]
        node: Any = self.file
        for part in name.split("."):
            node = node.get(part, MISSING) if isinstance(node, dict) else MISSING
        return f"override /{GROUPS.get(name)}" in choices or not (node is MISSING or isinstance(node, dict))


def job_of(config: DictConfig, number: int) -> Job:
    """The job that a composed config describes, with its values not yet checked."""
    with plain_errors():
        for name in config:
            if name != "hydra":
                lookup(str(name))  # `+key=value` gets past the schema
        values: dict[str, Any] = {}
        for field in dataclasses.fields(Job):
            value = config[field.name]
            values[field.name] = OmegaConf.to_object(value) if OmegaConf.is_config(value) else value
        if config.devices:
            values["device"] = config.devices[number % len(config.devices)]
    job = Job(**values)
    other = job.reference.model
    if other and other.source == Model.source and not (other.name or other.path or other._target_):
        job.reference.model = _variant_of(job.model, other)
    return job


def _variant_of(model: Model, changes: Model) -> Model:
    """`reference.model.args.x=1` alone means the candidate's model, with its other arguments too."""
    said = {name: value for name, value in vars(changes).items() if value != getattr(Model(), name)}
    said["args"] = OmegaConf.to_container(OmegaConf.merge(model.args, changes.args))
    return dataclasses.replace(model, **said)


def rehearse(config: DictConfig, number: int = 0) -> Job:
    """The job as it will be when launched, which raises now what would otherwise be raised then."""
    config.hydra.job.num = config.hydra.job.id = number
    HydraConfig.instance().set_config(config)
    try:
        return job_of(config, number)
    finally:
        HydraConfig.instance().cfg = None
        OmegaConf.set_readonly(config.hydra, False)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise ConfigError(_reworded(error)) from None
    except ValueError as error:  # Hydra's word for a malformed defaults list; ConfigError is one too
        raise ConfigError(str(error)) from None


def _count(items: Sequence[str], if_none: int) -> int:
    return len(items) or if_none


def _required() -> None:
    """For a preset's key that the user must set. Hydra's own `???` gives way to the schema's default."""
    raise LookupError(_REQUIRED)


def _store_user_file(content: dict[str, Any]) -> str:
    """Under a name of its own, as the file may be called config.yaml too. It builds on the base config."""
    defaults = [entry for entry in content.get("defaults", []) if entry not in (BASE_CONFIG, "/config")]
    overrides = [entry for entry in defaults if _is_override(entry)]
    others = [entry for entry in defaults if entry not in overrides]
    defaults = [BASE_CONFIG, *others, *([] if "_self_" in others else ["_self_"]), *overrides]
    with plain_errors():
        ConfigStore.instance().store(_USER_CONFIG, content | {"defaults": defaults})
    return _USER_CONFIG


def _is_override(entry: Any) -> bool:
    return isinstance(entry, dict) and any(group.startswith("override ") for group in entry)


def _reworded(error: BaseException) -> str:
    if isinstance(error, MissingConfigException) and "/" in (error.missing_cfg_file or ""):
        return _missing_preset(str(error.missing_cfg_file), error.options or [])
    if isinstance(error, OverrideParseException):
        return f"Cannot read `{error.override}`: {str(error).splitlines()[0]}"
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return str(error).partition("\nSearch path:")[0].partition("\n\nConfig search path")[0].strip()

    name, reason = str(cause.full_key or ""), str(cause).splitlines()[0]
    if isinstance(cause, MissingMandatoryValue) or _REQUIRED in reason:
        return f"This config needs a value for {name}: add {name}=..."
    if name in KEYS and KEYS[name].type in _EXPECTED and (value := re.match(r"Value '(.*)' (of|is)", reason)):
        return f"{name}={value[1]} is not valid: it must be {_EXPECTED[KEYS[name].type]}."
    return f"{name}: {reason}" if name else reason


def _missing_preset(path: str, options: Sequence[str]) -> str:
    group, _, name = path.partition("/") if not path.startswith("hydra/") else path.rpartition("/")
    extra = name.partition("_")[0]
    if group == "hydra/launcher" and extra in ("joblib", "submitit", "ray"):
        return f"The {extra} launcher is not installed. In a clone, run: pip install '.[{extra}]'"
    if group == "model" and name.endswith(".py"):
        return f"model={name} is not a model's name. Did you mean model=file model.path={name}?"
    return f"{group}={name} is not valid. {suggestion(name, options)}"
