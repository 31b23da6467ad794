"""Where Hydra finds configs: the built-in presets, and the user's own folders."""

import functools
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from ...config.catalog import torchvision_models
from .. import yaml_file
from ..keys import BLANK_MODEL, GROUPS, KEYS, presets

BASE_CONFIG = "config"


class UserFolder(FileConfigSource):
    """Searched before the presets, so that a user's file with a built-in name is the one that counts."""

    @staticmethod
    def scheme() -> str:
        return "user"

    def load_config(self, config_path: str) -> ConfigResult:
        header, content = self._read(config_path.removesuffix(".yaml"))
        source = f"{self.scheme()}://{self.path}"
        return ConfigResult(self.provider, source, OmegaConf.create(content), header)

    def is_group(self, config_path: str) -> bool:
        # A folder that happens to be called `python` must not turn that key into a group.
        return (config_path in GROUPS or config_path not in KEYS) and super().is_group(config_path)

    def is_config(self, config_path: str) -> bool:
        return config_path.removesuffix(".yaml") not in (BASE_CONFIG, "schema") and self._has(config_path)

    def _has(self, config_path: str) -> bool:
        return super().is_config(config_path)

    def _read(self, name: str) -> tuple[dict[str, str | None], dict[str, Any]]:
        path = Path(self.path, f"{name}.yaml")
        text = yaml_file.read_text(path)
        header = self._get_header_dict(text[:512])
        group = name.rpartition("/")[0]
        if group in ("experiment", "launcher"):
            header["package"] = "_global_"
        package = (header["package"] or group.replace("/", ".")).removeprefix("_global_").lstrip(".")
        return header, yaml_file.parse(text, path, package)


class Presets(UserFolder):
    """conf/, and a preset for each of torchvision's models."""

    @staticmethod
    def scheme() -> str:
        return "presets"

    def is_config(self, config_path: str) -> bool:
        group, _, name = config_path.removesuffix(".yaml").partition("/")
        return self._has(config_path) or (group == "model" and name in (BLANK_MODEL, *torchvision_models()))

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if config_path == "model" and results_filter is not ObjectType.GROUP:
            return presets("model")
        return super().list(config_path, results_filter)

    def _read(self, name: str) -> tuple[dict[str, str | None], dict[str, Any]]:
        if name == BASE_CONFIG:  # it declares the groups, which other files can only override
            return {"package": None}, _base_config(Path(self.path, f"{name}.yaml"))
        if name == f"model/{BLANK_MODEL}":
            return {"package": None}, {"name": None}
        if not self._has(name):
            return {"package": None}, {"source": "torchvision", "name": name.removeprefix("model/")}
        return super()._read(name)


@functools.cache
def _base_config(path: Path) -> Any:
    return OmegaConf.to_container(OmegaConf.load(path))
