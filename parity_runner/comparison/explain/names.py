"""Naming a call or a tensor as the model's author would."""

from collections.abc import Mapping, Sequence

from ...worker.protocol.keys import (
    INNER_GRADIENT,
    LOSS,
    OPERAND,
    PART,
    PRODUCT,
    ROOT,
    CallId,
    Key,
    module_name,
)
from ...worker.protocol.records import CallRecord

Calls = Mapping[CallId, CallRecord]

_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth")


def named_call(calls: Calls, call: CallId) -> str:
    if call.module in (ROOT, LOSS, PART):
        return "the loss" if call.module == LOSS else "the model's own code"
    kind = calls[call].kind if call in calls else None
    return f"`{call.module}` ({kind})" if kind else f"`{call.module}`"


def named_tensor(calls: Calls, key: Key, owner: CallId, others: Sequence[Key]) -> str:
    """Name a tensor as the code of `owner` sees it. `others` show whether an output is the only one."""
    if key.is_result:
        return _result(calls, key, owner)
    tensor = key.differentiated
    if tensor.role == "parameter":
        return f"the gradient of `{tensor.name}`"
    if tensor != key:
        return f"the gradient of {_at_boundary(calls, tensor, owner, others)}"
    if key.role == "draw":
        return f"the draw of `{key.op_family}`"
    if key.role == OPERAND:
        return f"the argument `{key.argument}` of `{key.op_family}`"
    if key.factor_index is not None:
        return f"result {key.factor_index} of `{key.op_family}`"
    if key.role == "decision" and key.argument == PRODUCT:
        return f"the matrix that the results of `{key.op_family}` stand for"
    if key.role == "decision":
        return f"an operand of `{key.op_family}`"
    return f"the buffer `{key.name}`" if key.role == "buffer" else _at_boundary(calls, key, owner, others)


def path_of(key: Key) -> str:
    """A short name for a table, such as `blocks.0.mlp: output 0`. A weight has its own."""
    if key.role == "state" or key.is_result:
        return key.name
    tensor, call = (
        key.differentiated,
        ("(loss)" if key.module == LOSS else module_name(key.call) or "(root)")
        + (f"[{key.number}]" if key.number else ""),
    )
    return f"{call}: {tensor.role} {tensor.name}" + (
        f" of {tensor.module}" if tensor.call != key.call else ""
    )


def _at_boundary(calls: Calls, key: Key, owner: CallId, others: Sequence[Key]) -> str:
    if key.role == INNER_GRADIENT:
        return f"the model's own gradient of {_at_boundary(calls, key.inner_target, owner, others)}"
    if key.role == "input":
        name = _argument(calls, key.call, key.name)
    elif key.overwritten_input:
        name = f"{_argument(calls, key.call, key.overwritten_input)} as the call leaves it"
    else:
        is_alone = not any(other[:3] == key[:3] and other.name != key.name for other in others)
        name = "the output" if key.name == "0" and is_alone else _output(key.name)
    if key.call == owner:
        return name
    return f"{name} of {'the model' if key.module in (ROOT, PART) else named_call(calls, key.call)}"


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
    names = calls[call].argument_names if call in calls else []
    if position.isdecimal() and int(position) < len(names):
        return f"`{names[int(position)]}{dot}{inner}`"
    return f"the {_ORDINALS[int(name)]} input" if _is_small_number(name) else f"`{name}`"


def _is_small_number(name: str) -> bool:
    return name.isdecimal() and int(name) < len(_ORDINALS)
