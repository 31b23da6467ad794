"""Reads a YAML file as people save and write it, into a config that Hydra can compose."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ..config.catalog import BUILTIN_MODELS, torchvision_models
from ..config.validate import ConfigError
from .hydra_adapter.overrides import quoted
from .keys import GROUPS, KEYS, is_free_form, lookup, preset_name

MAX_FILE_BYTES = 1_000_000
MAX_VALUES = 100_000  # aliases can nest a small file into billions of values

_PARAMS = "hydra.sweeper.params"
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]*)")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over the limit for a config file, {MAX_FILE_BYTES:,} bytes.")
    try:
        return yaml.reader.Reader(raw).prefix(len(raw)).strip("\N{BOM}\0")
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{path} is not plain UTF-8 text: {error.reason}, at position {error.position + 1}."
        ) from None


def parse(text: str, path: Path, package: str = "") -> dict[str, Any]:
    """`package` is the key under which the file's content lands; "" is the top level."""
    try:
        for token in yaml.scan(text):
            if isinstance(token, yaml.ScalarToken) and token.plain and token.start_mark and token.end_mark:
                _refuse_no_break_space(text, path, token.start_mark.index, token.end_mark.index)
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        if error.context_mark and error.problem_mark:
            _refuse_no_break_space(text, path, error.context_mark.index, error.problem_mark.index)
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise ConfigError(f"{path}, line {line}: this is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
    if root is None:
        return {}
    reader = _Reader(package)
    try:
        return reader.config(root)
    except ConfigError as error:
        raise ConfigError(f"{path}, line {reader.line}: {error}") from None
    except RecursionError:
        raise ConfigError(f"{path} has an alias that contains itself.") from None


def _refuse_no_break_space(text: str, path: Path, start: int, end: int) -> None:
    """Text pasted from a web page has no-break spaces, which YAML reads as letters, not indentation."""
    position = text.find("\N{NO-BREAK SPACE}", start, end)
    if position >= 0:
        raise ConfigError(
            f"{path}, line {len(text[: position + 1].splitlines())}: there is a no-break space. "
            "Type a plain space, or put quotes around a value that needs this one."
        ) from None


class _Reader:
    """Reads YAML's nodes by the schema's types. YAML's own guesses turn `no` into false and 2.10 into 2.1."""

    def __init__(self, package: str) -> None:
        self.package = package
        self.line = 1
        self.values_read = 0
        self.settings: dict[str, Any] = {}  # by dotted key
        self.choices: dict[str, str | None] = {}  # of presets
        self.axes: dict[str, str] = {}  # of a sweep
        self.defaults: list[Any] = []
        self.seen: set[str] = set()

    def config(self, root: yaml.Node) -> dict[str, Any]:
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError("a config file holds lines of the form `key: value`, such as `model: vgg16`.")
        self._section(root, self.package)
        if not self.package:
            self._imply_models()

        config: dict[str, Any] = {}
        prefix = f"{self.package}." if self.package else ""
        # Outer keys first, or `model.args` would replace a `model.args.width` that stood above it.
        for name in sorted(self.settings, key=lambda name: name.count(".")):
            _put(config, name.removeprefix(prefix).split("."), self.settings[name])
        if self.axes:
            _put(config, _PARAMS.split("."), self.axes)
            config["hydra"].setdefault("mode", "MULTIRUN")
        chosen = [{f"override /{GROUPS[name]}": choice} for name, choice in self.choices.items()]
        if self.defaults or chosen:
            config["defaults"] = self.defaults + chosen
        return config

    def _section(self, node: yaml.MappingNode, prefix: str) -> None:
        for word, value in self._entries(node):
            name = f"{prefix}.{word}" if prefix else word
            if word == "defaults" and prefix == self.package:
                self._defaults(value)
            elif name == _PARAMS and isinstance(value, yaml.MappingNode):
                self.axes |= {key: self._axis(values) for key, values in self._entries(value)}
            elif name.partition(".")[0] == "hydra":
                if isinstance(value, yaml.MappingNode) and _PARAMS.startswith(f"{name}."):
                    self._section(value, name)
                else:
                    self.settings[name] = self._plain(value, typed=not name.endswith("dir"))
            else:
                self._setting(name, value)

    def _setting(self, name: str, node: yaml.Node) -> None:
        if is_free_form(name):
            self.settings[name] = self._plain(node, typed=_has_no_schema(name))
            return
        key = lookup(name)
        if isinstance(node, yaml.MappingNode) and any(known.startswith(f"{name}.") for known in KEYS):
            self._section(node, name)
            return
        if name in self.seen:
            raise ConfigError(f"{name} is set twice.")
        self.seen.add(name)

        value = self._plain(node, typed=_has_no_schema(name))
        if key.optional and isinstance(value, str) and value.lower() == "none":
            value = None
        takes_one = name in GROUPS or not (key.is_list or key.is_section)
        if isinstance(value, list) and takes_one:
            self.axes[name] = self._axis(node)
        elif value is None and not key.optional:
            if not (key.is_list or (key.is_section and name not in GROUPS)):
                raise ConfigError(f"{name} has no value.")
            if key.is_list:
                self.settings[name] = []
        elif name in GROUPS and not isinstance(value, dict):
            self.choices[name] = value and preset_name(name, value)
        elif key.is_section and not isinstance(value, dict):
            raise ConfigError(f"{name} holds several keys, so it cannot be {value}.")
        elif key.is_list and not isinstance(value, list) and value and not str(value).startswith("${"):
            self.settings[name] = [value]
        else:
            self.settings[name] = value

    def _defaults(self, node: yaml.Node) -> None:
        """Read a `defaults` list. The built-in config has every group, so each choice becomes an override."""
        entries = self._plain(node, typed=False)
        if not isinstance(entries, list):
            raise ConfigError("defaults must be a list.")
        names = {hydras: ours for ours, hydras in GROUPS.items()} | {ours: ours for ours in GROUPS}
        for entry in entries:
            group, choice = next(iter(entry.items()), ("", "")) if isinstance(entry, dict) else ("", "")
            name = names.get(group.removeprefix("override ").lstrip("/"))
            if name and not self.package and isinstance(choice, str | None):
                self.choices.setdefault(name, choice and preset_name(name, choice))
            else:
                self.defaults.append(entry)

    def _imply_models(self) -> None:
        """Turn `model.name` or `model.path` into a choice of preset, which `model=` can then override."""
        for key in ("model", "reference.model"):
            if key in self.choices or key in self.axes or f"{key}.source" in self.settings:
                continue
            name = preset_name(key, str(self.settings.get(f"{key}.name")))
            if name in BUILTIN_MODELS or name in torchvision_models():
                del self.settings[f"{key}.name"]
                self.choices[key] = name
            elif self.settings.get(f"{key}.path"):
                self.choices[key] = "file"

    def _axis(self, node: yaml.Node) -> str:
        """A sweep's values, written as they would be on the command line."""
        values = self._plain(node, typed=False)
        if values == []:
            raise ConfigError("a list of values to sweep over is empty.")
        if isinstance(values, str):
            return values
        return ",".join(map(_as_override, values if isinstance(values, list) else [values]))

    def _entries(self, node: yaml.MappingNode) -> Iterator[tuple[str, yaml.Node]]:
        own = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        try:
            yaml.SafeLoader("").flatten_mapping(node)  # `<<: *anchor`
        except yaml.YAMLError:
            raise ConfigError("`<<` takes a mapping.") from None
        for word, (key, value) in {str(key.value): (key, value) for key, value in node.value}.items():
            self.line = key.start_mark.line + 1
            if own.count(word) > 1:
                raise ConfigError(f"{word} is set twice.")
            yield word, value

    def _plain(self, node: yaml.Node, typed: bool) -> Any:
        """Scalars stay text, for the schema to convert, unless `typed` says that there is no schema."""
        self.values_read += 1
        if self.values_read > MAX_VALUES:
            raise ConfigError(f"the file holds over {MAX_VALUES:,} values.")
        if isinstance(node, yaml.MappingNode):
            return {word: self._plain(value, typed) for word, value in self._entries(node)}
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item, typed) for item in node.value]
        assert isinstance(node, yaml.ScalarNode)
        text = node.value
        if node.tag.endswith(":null"):
            return None
        if node.style is not None or not typed:
            return text
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        if _INTEGER.fullmatch(text):
            return int(text)
        return float(text) if _FLOAT.fullmatch(text) else text


def _has_no_schema(name: str) -> bool:
    return bool(re.search(r"(\.args|compile\.options)(\.|$)", name))


def _as_override(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_override, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_as_override(item)}" for key, item in value.items()) + "}"
    if value is None:
        return "null"
    return value if _INTEGER.fullmatch(value) or _FLOAT.fullmatch(value) else quoted(value)


def _put(config: dict[str, Any], path: list[str], value: Any) -> None:
    for part in path[:-1]:
        if not isinstance(config.get(part), dict):
            config[part] = {}
        config = config[part]
    config[path[-1]] = value
