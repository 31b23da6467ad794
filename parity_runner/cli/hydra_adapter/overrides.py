"""Turns `key=value`, as people type it, into what Hydra's parser and groups accept, and back."""

import difflib
import os
import re
from collections.abc import Iterable, Sequence

from hydra.core.override_parser.types import Quote, QuotedString

from ...config.validate import ConfigError
from ..keys import BLANK_MODEL, GROUPS, KEYS, ConfigKey, is_free_form, lookup, preset_name, presets

_OVERRIDE = re.compile(r"(\+\+|\+|~|)([^=]*)(?:=(.*))?", re.DOTALL)
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ITEM = re.compile(rf"\s*((?:{_QUOTED})(?=\s*(?:,|$))|(?:\$\{{[^}}]*\}}|\[[^\]]*\]|\\,|[^,])*)\s*(,|$)")
_FUNCTION = re.compile(r"(choice|range|glob|interval|sort|shuffle|tag|str|int|float|bool)\(.*\)")
_PLAIN = re.compile(r"(?!(?i:inf|nan)$)[A-Za-z_/][\w./:+-]*", re.ASCII)
_HYDRA_FOLDERS = ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")
_AS_TYPED = {hydras: ours for ours, hydras in GROUPS.items()}
_RENAME = "reference.model.rename"
_VARIABLE = ConfigKey(str, optional=True)


def mended(words: Iterable[str]) -> list[str]:
    """Hydra's form of each override. Mending twice changes nothing."""
    return [_mend(word) for word in words]


def as_typed(overrides: Sequence[str]) -> list[str]:
    """For the tables: without what mending added, or what has no bearing on a job's result."""
    words = []
    for override in overrides:
        name, value = key_of(override), override.partition("=")[2]
        if value == BLANK_MODEL or name in ("resume", "launcher"):
            continue
        if re.fullmatch(r"'[^'\\,]*'", value):
            value = value[1:-1]
        if name in _AS_TYPED:
            words.append(f"{_AS_TYPED[name]}={value or 'null'}")
        else:
            words.append(f"{override.partition('=')[0].removeprefix('++')}={value}")
    return words


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quoted(text: str) -> str:
    """Hydra's grammar has no place for `é`, `(` or `~`, and reads the name 2.10 as the number 2.1."""
    return text if _PLAIN.fullmatch(text) else QuotedString(text, Quote.single).with_quotes()


def _mend(word: str) -> str:
    match = _OVERRIDE.fullmatch(word)
    assert match is not None
    prefix, name, value = match[1], match[2].strip(), match[3]
    if value is None:
        if prefix == "~":
            return word
        raise ConfigError(f"`{word}` is not of the form key=value. {_meant_by(name)}")
    if name in _HYDRA_FOLDERS:
        return f"{prefix}{name}={_text(os.path.expanduser(value))}"
    if prefix == "~" or name.startswith(("hydra.", "hydra/")) or "@" in name:
        return word
    if name.startswith(f"{_RENAME}."):
        return _renaming(name.removeprefix(f"{_RENAME}."), value)
    if name.removeprefix("reference.").startswith("env.") and not _FUNCTION.fullmatch(value):
        texts = [_scalar(item, _VARIABLE) for item in _items(value)] if value else ["''"]
        return f"++{name}={','.join(texts)}"
    if is_free_form(name):
        return f"++{name}={_literal(value)}"
    if prefix == "+" and name not in KEYS and "." not in name:
        return word  # a group of the user's own, if composing finds one

    key = lookup(name)
    if value.startswith("{"):
        return f"{'++' if key.is_section else ''}{name}={value}"
    if not value.strip():
        raise ConfigError(f"{name}= has no value." + (" To unset it, write null." if key.optional else ""))
    if _FUNCTION.fullmatch(value):
        return f"{GROUPS.get(name, name)}={value}"
    if not key.optional and not key.is_list and value.lower() == "null":
        raise ConfigError(f"{name} cannot be null.")
    if name in GROUPS:
        choices = [quoted(preset_name(name, item.strip("'\""))) for item in _items(value)]
        return f"{GROUPS[name]}={','.join(choices)}"
    if key.is_section:
        inside = [known for known in KEYS if known.startswith(f"{name}.")] or [f"{name}.NAME"]
        raise ConfigError(
            f"{name} holds several keys, so it cannot be {value}. Set one, such as {inside[0]}=."
        )
    if key.is_list:
        return f"{name}={','.join(_list(item, key) for item in _items(value))}"
    if key.type is str and "," in value and os.path.exists(os.path.expanduser(value)):
        return f"{name}={quoted(value)}"
    return f"{name}={','.join(_scalar(item, key) for item in _items(value))}"


def _renaming(module: str, value: str) -> str:
    """A dot in a module's name must not read as a level of nesting."""
    names = _list(value, ConfigKey(list[str])) if value.startswith("[") else _text(value)
    if "." not in module:
        return f"++{_RENAME}.{module}={names}"
    if re.fullmatch(r"\d+\.\d+", module):
        raise ConfigError(f"Hydra would read the name {module} as a number. Set {_RENAME} in a YAML file.")
    return f"++{_RENAME}={{{module}:{names}}}"


def _meant_by(word: str) -> str:
    if word in KEYS:
        return f"Did you mean {word}=VALUE, with no spaces?"
    if word in presets("model"):
        return f"Did you mean model={word}?"
    if word.endswith(".py"):
        return f"Did you mean model.path={word}?"
    commands = difflib.get_close_matches(word, ["report", "diff"], n=1)
    return f"Did you mean the command {commands[0]}, as the first word?" if commands else "See --help."


def _items(value: str) -> list[str]:
    """Splits at the commas that are outside quotes, brackets and interpolations."""
    if value.startswith("[") and "{" in value:
        return [value]
    items = []
    for match in _ITEM.finditer(value):
        items.append(match[1].strip())
        if not match[2]:
            break
    if not all(items):
        raise ConfigError(f"`{value}` has an empty value. Leave no space after a comma.")
    return items


def _scalar(item: str, key: ConfigKey) -> str:
    # A variable may well be meant to say "none".
    if key.optional and item.lower() in (("null",) if key is _VARIABLE else ("none", "null")):
        return "null"
    return _text(item) if key.type is str else _literal(item)


def _list(item: str, key: ConfigKey) -> str:
    if item.lower() in ("none", "null"):
        return "null" if key.optional else "[]"
    if item.startswith("${") or "{" in item:
        return item
    inner = item[1:-1].strip() if item.startswith("[") and item.endswith("]") else item
    mend = _text if key.type == list[str] else _literal
    return f"[{','.join(mend(entry) for entry in _items(inner))}]" if inner else "[]"


def _text(item: str) -> str:
    if re.fullmatch(_QUOTED, item):
        return item
    return quoted(re.sub(r"\\([ ,()\[\]=])", r"\1", item))  # Hydra's own escapes are not needed in quotes


def _literal(item: str) -> str:
    """A number, a boolean or a structure keeps its type."""
    hydra_reads_it = item.isascii() and "~" not in item
    return item if hydra_reads_it or item.startswith(("[", "{")) else _text(item)
