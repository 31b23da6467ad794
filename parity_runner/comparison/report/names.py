"""Naming a call or a tensor as the model's author would."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...judge.evidence import Observation
from ...worker.protocol.keys import LOSS, ROOT, CallId, Key

Calls = Mapping[CallId, dict[str, Any]]

_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth")


def named_call(calls: Calls, call: CallId) -> str:
    if call.module in (ROOT, LOSS):
        return "the loss" if call.module else "the model's own code"
    kind = calls.get(call, {}).get("kind")
    return f"`{call.module}` ({kind})" if kind else f"`{call.module}`"


def named_tensor(calls: Calls, seen: Observation, others: Sequence[Observation]) -> str:
    """As its owner knows it. `others` show whether an output is the only one."""
    key = seen.key._replace(name=seen.key.name.partition("@")[0])
    if seen.is_result:
        return _result(calls, key, seen.owner)
    if key.role == "grad_output":
        role, _, name = key.name.partition(".")
        if role == "parameter":
            return f"the gradient of `{name}`"
        return (
            f"the gradient of {_at_boundary(calls, key._replace(role=role, name=name), seen.owner, others)}"
        )
    if key.role == "grad_input":
        inner = re.fullmatch(r"(.*)\[(\d+)\]\.(\w+)\.(.*)", key.name)
        source = Key(inner[1], int(inner[2]), inner[3], inner[4]) if inner else key._replace(role="input")
        return f"the gradient of {_at_boundary(calls, source, seen.owner, others)}"
    if key.role == "decision":
        return f"an operand of `{key.name.partition('#')[0]}`"
    if key.role in ("param_grad", "buffer"):
        return f"the {'buffer' if key.role == 'buffer' else 'gradient of'} `{key.name}`"
    return _at_boundary(calls, key, seen.owner, others)


def _at_boundary(calls: Calls, key: Key, owner: CallId, others: Sequence[Observation]) -> str:
    if key.role == "input":
        name = _argument(calls, key.call, key.name)
    elif key.name.startswith("input."):
        name = f"{_argument(calls, key.call, key.name.removeprefix('input.'))} as the call leaves it"
    else:
        is_alone = not any(o.key[:3] == key[:3] and o.key.name != key.name for o in others)
        name = "the output" if key.name == "0" and is_alone else _output(key.name)
    if key.call == owner:
        return name
    return f"{name} of {'the model' if key.module == ROOT else named_call(calls, key.call)}"


def _result(calls: Calls, key: Key, owner: CallId) -> str:
    own_name = key.name.rpartition(".")[2]
    of_owner = f" of {named_call(calls, owner)}" if owner.module else ""
    if key.role in ("output", "text"):
        output = "the model's " + _output(key.name).removeprefix("the ")
        return output + (f", from {named_call(calls, owner)}," if owner.module else "")
    if key.role in ("input", "grad_input"):
        given = _argument(calls, CallId(ROOT, 0), key.name)
        return (
            f"the gradient of {given}"
            if key.role == "grad_input"
            else f"the caller's {given.removeprefix('the ')}"
        )
    if key.role == "param_grad":
        return f"`{own_name}.grad`{of_owner}"
    return "the loss" if key.role == "loss" else f"the {key.role} `{own_name}`{of_owner}"


def _output(name: str) -> str:
    return f"the {_ORDINALS[int(name)]} output" if _is_small_number(name) else f"the output `{name}`"


def _argument(calls: Calls, call: CallId, name: str) -> str:
    position, dot, inner = name.partition(".")
    names = calls.get(call, {}).get("argument_names", ())
    if position.isdecimal() and int(position) < len(names):
        return f"`{names[int(position)]}{dot}{inner}`"
    return f"the {_ORDINALS[int(name)]} input" if _is_small_number(name) else f"`{name}`"


def _is_small_number(name: str) -> bool:
    return name.isdecimal() and int(name) < len(_ORDINALS)
