"""The mistakes that can be slipped into a model: in its code, its constants, or its checkpoint."""

import ast
import copy
import functools
import inspect
import random
import re
import sys
import textwrap
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from slip_judge import called, weights_of
from torch import nn

_CALL = nn.Module._call_impl.__code__


class NoPlace(Exception):
    """The model has no place for this kind of slip."""


class Slip(NamedTuple):
    what: str
    modules: list[str]  # whose code, constant or weight it changed
    weights: tuple[str, ...] = ()


@dataclass
class Subject:
    """What is known of a model before the slip."""

    lines: dict[tuple[str, str], set[int]]  # that ran, by module and method
    called: set[str]  # modules
    untrained: dict[str, torch.Tensor]


# It changes the model that it is given.
Kind = Callable[[nn.Module, Subject, random.Random], Slip]


def studied(model: nn.Module, inputs: Any, untrained: dict[str, torch.Tensor]) -> Subject:
    model = copy.deepcopy(model)
    names = {id(module): name for name, module in model.named_modules()}
    subject = Subject(defaultdict(set), set(), untrained)

    def on_call(frame: types.FrameType, event: str, value: Any) -> Any:
        module, code = frame.f_locals.get("self"), frame.f_code
        if id(module) not in names:
            return None
        if code is _CALL:
            subject.called.add(names[id(module)])
        method = getattr(type(module), code.co_name, None)
        is_own = inspect.isfunction(method) and inspect.unwrap(method).__code__ is code
        if not is_own or method.__module__.startswith("torch.") or _module_in_call(frame) is not module:
            return None
        lines = subject.lines[names[id(module)], code.co_name]

        def on_line(frame: types.FrameType, event: str, value: Any) -> Any:
            lines.add(frame.f_lineno)
            return on_line

        return on_line

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        called(model, copy.deepcopy(inputs))
    finally:
        sys.settrace(before)
    return subject


def _module_in_call(frame: Any) -> nn.Module | None:
    while frame and frame.f_code is not _CALL:
        frame = frame.f_back
    return frame and frame.f_locals["self"]


# In the code. A mutation yields what may stand in a node's place.

Mutation = Callable[[ast.AST], Iterator[ast.AST]]
_OTHER_OPERATORS = {
    ast.Add: (ast.Sub, ast.Mult),
    ast.Sub: (ast.Add,),
    ast.Mult: (ast.Div, ast.Add),
    ast.Div: (ast.Mult,),
    ast.Pow: (ast.Mult,),
}
_TAKES_DIMS = re.compile(
    "(log_)?softmax|mean|sum|var|cumsum|cat|stack|chunk|split|unbind|transpose|permute|flatten|unsqueeze|roll"
)


def _with(node: ast.AST, **fields: Any) -> ast.AST:
    return ast.copy_location(type(node)(**dict(ast.iter_fields(node)) | fields), node)


def _code(template: str, *parts: ast.AST) -> ast.AST:
    return ast.parse(template.format(*(f"({ast.unparse(part)})" for part in parts)), mode="eval").body


def _integer(node: ast.AST) -> int | None:
    return int(text) if re.fullmatch(r"-?\d+", text := ast.unparse(node)) else None


def _other_operator(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.BinOp | ast.AugAssign):
        yield from (_with(node, op=other()) for other in _OTHER_OPERATORS.get(type(node.op), ()))


def _other_number(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Constant) and type(node.value) is float:
        yield from (ast.Constant(node.value * factor or 0.1) for factor in (0.5, 1.01, 2))
    elif isinstance(node, ast.BinOp | ast.Slice | ast.Call):  # elsewhere an integer is mostly an index
        for field in ("left", "right", "lower", "upper"):
            if getattr(node, field, None) and (value := _integer(getattr(node, field))) is not None:
                yield _with(node, **{field: ast.Constant(value + 1)})
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "pow" and node.args:
            yield _with(node, args=[*node.args[:-1], _code("{} + 2", node.args[-1])])


def _other_dim(node: ast.AST) -> Iterator[ast.AST]:
    def others(given: ast.AST) -> list[ast.AST]:
        dim = _integer(given)
        return [] if dim is None else [ast.Constant(dim - 1), ast.Constant(dim + 1)]

    if isinstance(node, ast.keyword) and node.arg in ("dim", "axis"):
        yield from (_with(node, value=other) for other in others(node.value))
    if isinstance(node, ast.Call) and _TAKES_DIMS.fullmatch(getattr(node.func, "attr", "")):
        for at, given in enumerate(node.args):
            for other in others(given):
                yield _with(node, args=[*node.args[:at], other, *node.args[at + 1 :]])
        if node.func.attr == "permute":
            yield from _swapped_arguments(node)


def _dropped_call(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Call):
        receiver = getattr(node.func, "value", None)
        if receiver and ast.unparse(receiver) not in ("self", "torch", "F", "nn.functional", "math"):
            yield receiver
        elif node.args and not isinstance(node.args[0], ast.Starred):
            yield node.args[0]


def _dropped_term(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.BinOp) and type(node.op) in _OTHER_OPERATORS:
        yield from (node.left, node.right)
    elif isinstance(node, ast.AugAssign):
        yield ast.Pass()


def _method_added(method: str, node: ast.AST) -> Iterator[ast.AST]:
    def added(value: ast.AST) -> ast.AST:
        return _code(f"{{}}.{method}()", value)

    if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call | ast.BinOp):
        yield _with(node, value=added(node.value))
    elif isinstance(node, ast.BinOp):
        yield from (_with(node, left=added(node.left)), _with(node, right=added(node.right)))
    elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Name):
        yield _with(node, args=[added(node.args[0]), *node.args[1:]])


def _swapped_arguments(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Add | ast.Mult):
        yield _with(node, left=node.right, right=node.left)
    field = "args" if isinstance(node, ast.Call) else "elts"
    items = getattr(node, field, [])
    for at in range(len(items) - 1):
        yield _with(node, **{field: [*items[:at], items[at + 1], items[at], *items[at + 2 :]]})


def _same_arithmetic(node: ast.AST) -> Iterator[ast.AST]:
    forms = {
        ast.Add: ("{1} + {0}", "({0} / 3 + {1} / 3) * 3", "({0} * 7 + {1} * 7) / 7"),
        ast.Mult: ("{1} * {0}", "({0} * 3) * {1} / 3", "({0} / 7) * ({1} * 7)"),
        ast.Sub: ("-{1} + {0}",),
        ast.Div: ("{0} * (1 / {1})",),
    }
    if isinstance(node, ast.BinOp):
        yield from (_code(form, node.left, node.right) for form in forms.get(type(node.op), ()))


@functools.cache
def _tree_of(function: Any) -> ast.FunctionDef:
    lines, first = inspect.getsourcelines(function)
    source = "".join(lines)
    # Within a class, so that `super()` works. Unlike dedenting, that leaves long strings alone.
    tree = ast.parse("class Slipped:\n" + (source if source[0].isspace() else textwrap.indent(source, " ")))
    return ast.increment_lineno(tree, first - 2).body[0].body[0]


@functools.cache
def _mutants(function: Any, mutation: Mutation) -> list[tuple[ast.AST, ast.AST]]:
    nodes = (node for statement in _tree_of(function).body for node in ast.walk(statement))
    return [(n, new) for n in nodes for new in mutation(n) if ast.unparse(new) != ast.unparse(n)]


def _in_code(mutation: Mutation, model: nn.Module, subject: Subject, rng: random.Random) -> Slip:
    places = defaultdict(list)  # by function, so that a layer counts once however often it is repeated
    for (name, method), lines in subject.lines.items():
        function = inspect.unwrap(getattr(type(model.get_submodule(name)), method))
        places[function] += [
            (name, *pair) for pair in _mutants(function, mutation) if pair[0].lineno in lines
        ]
    function = _one_of([function for function in places if places[function]], rng)
    name, node, new = rng.choice(places[function])

    module, method = model.get_submodule(name), function.__name__
    own = type(module)
    slipped = _rewrapped(getattr(own, method), function, _compiled(function, node, new))
    module.__class__ = type(own.__name__, (own,), {method: slipped, "__module__": own.__module__})
    where = f"{Path(function.__code__.co_filename).name}:{node.lineno}"
    return Slip(f"`{ast.unparse(node)}` became `{ast.unparse(new)}` at {where}", [name])


def _compiled(function: Any, node: ast.AST, new: ast.AST) -> Any:
    new = copy.deepcopy(new)
    for part in ast.walk(new):
        ast.copy_location(part, node)
    holder = ast.parse("class Slipped: pass")
    holder.body[0].body = [copy.deepcopy(_tree_of(function), {id(node): new})]
    code = compile(holder, function.__code__.co_filename, "exec")
    for name in ("Slipped", function.__name__):
        code = next(each for each in code.co_consts if getattr(each, "co_name", None) == name)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return _like(function, code, tuple(cells[name] for name in code.co_freevars))


def _rewrapped(outer: Any, inner: Any, new: Any) -> Any:
    """`outer`'s decorators, around `new` in place of `inner`."""
    if outer is inner:
        return new
    cells = outer.__closure__ or ()
    if not any(cell.cell_contents is outer.__wrapped__ for cell in cells):
        raise NoPlace
    wrapped = _rewrapped(outer.__wrapped__, inner, new)
    closure = tuple(types.CellType(wrapped) if c.cell_contents is outer.__wrapped__ else c for c in cells)
    return functools.update_wrapper(_like(outer, outer.__code__, closure), wrapped)


def _like(function: Any, code: types.CodeType, closure: tuple[types.CellType, ...]) -> Any:
    made = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def _one_of(places: list[Any], rng: random.Random) -> Any:
    if not places:
        raise NoPlace
    return rng.choice(places)


# In the constants


def _in_attribute(
    pattern: str, factors: tuple[float, ...], model: nn.Module, subject: Subject, rng: random.Random
) -> Slip:
    places = [
        (name, module, key, value)
        for name, module in model.named_modules()
        for key, value in vars(module).items()
        if type(value) is float and re.search(pattern, key)
    ]
    name, module, key, value = _one_of(places, rng)
    setattr(module, key, value * rng.choice(factors) or 0.1)
    return Slip(f"{key} went from {value:.4g} to {getattr(module, key):.4g}", [name])


def _in_buffer(model: nn.Module, subject: Subject, rng: random.Random) -> Slip:
    weights = weights_of(model)
    computed = [(n, t) for n, t in model.named_buffers() if n not in weights and "num_batches" not in n]
    name, buffer = _one_of(computed, rng)
    if buffer.is_floating_point():
        how, new = rng.choice(
            [("to the power 1.1", buffer.sign() * buffer.abs() ** 1.1), ("halved", buffer / 2)]
        )
    else:
        how, new = "shifted by one place", buffer.roll(1, -1)
    if new.equal(buffer):
        raise NoPlace
    module, _, key = name.rpartition(".")
    setattr(model.get_submodule(module), key, new)
    return Slip(f"{name} {how}", [module])


# In the checkpoint. An alteration is given a weight and its value before training.

Alteration = Callable[[torch.Tensor, torch.Tensor, random.Random], tuple[str, torch.Tensor]]


def _transposed(weight: torch.Tensor, first: torch.Tensor, rng: random.Random) -> tuple[str, torch.Tensor]:
    return "transposed", weight.transpose(0, 1).reshape(weight.shape) if weight.dim() > 1 else weight


def _scaled(weight: torch.Tensor, first: torch.Tensor, rng: random.Random) -> tuple[str, torch.Tensor]:
    factor = rng.choice((0.5, 1.001, 1.02, 2))
    return f"times {factor}", weight * factor


def _rounded(weight: torch.Tensor, first: torch.Tensor, rng: random.Random) -> tuple[str, torch.Tensor]:
    dtype = rng.choice((torch.float16, torch.bfloat16))
    return f"rounded to {dtype}", weight.to(dtype)


def _stale(weight: torch.Tensor, first: torch.Tensor, rng: random.Random) -> tuple[str, torch.Tensor]:
    rate, updates = rng.choice((1e-3, 1e-4)), rng.randint(1, 5)
    steps = torch.randn(updates, *weight.shape, generator=torch.Generator().manual_seed(0)).sign()
    return f"{updates} updates of {rate} behind", weight + rate * steps.sum(0)


def _never_loaded(weight: torch.Tensor, first: torch.Tensor, rng: random.Random) -> tuple[str, torch.Tensor]:
    return "never loaded", first


def _in_weight(alteration: Alteration, model: nn.Module, subject: Subject, rng: random.Random) -> Slip:
    name, weight = rng.choice(list(weights_of(model).items()))
    how, new = alteration(weight, subject.untrained[name], rng)
    if new.float().equal(weight):
        raise NoPlace
    weight.copy_(new.clone())
    return Slip(f"{name} {how}", _holders(model, weight), (name,))


def _weights_swapped(model: nn.Module, subject: Subject, rng: random.Random) -> Slip:
    weights = weights_of(model)
    name, one = rng.choice(list(weights.items()))
    other = _one_of([n for n, t in weights.items() if t.shape == one.shape and not t.equal(one)], rng)
    kept = one.clone()
    one.copy_(weights[other])
    weights[other].copy_(kept)
    return Slip(
        f"{name} swapped with {other}", _holders(model, one) + _holders(model, weights[other]), (name, other)
    )


def _holders(model: nn.Module, weight: torch.Tensor) -> list[str]:
    tensors = model.state_dict().items()
    return [name.rpartition(".")[0] for name, t in tensors if t.data_ptr() == weight.data_ptr()]


_DROPOUT = "^p$|drop"
_EPS = "eps"
CODE: dict[str, Kind] = {
    "operator": functools.partial(_in_code, _other_operator),
    "number": functools.partial(_in_code, _other_number),
    "dim": functools.partial(_in_code, _other_dim),
    "dropped call": functools.partial(_in_code, _dropped_call),
    "dropped term": functools.partial(_in_code, _dropped_term),
    "detach": functools.partial(_in_code, functools.partial(_method_added, "detach")),
    "swapped arguments": functools.partial(_in_code, _swapped_arguments),
}
CONSTANTS: dict[str, Kind] = {
    "eps": functools.partial(_in_attribute, _EPS, (0.1, 10, 100, 1e6)),
    "scale": functools.partial(_in_attribute, f"^(?!.*({_DROPOUT}|{_EPS}))", (0.5, 1.01, 2)),
    "dropout rate": functools.partial(_in_attribute, _DROPOUT, (0.5, 2)),
    "computed buffer": _in_buffer,
}
CHECKPOINT: dict[str, Kind] = {
    "transposed": functools.partial(_in_weight, _transposed),
    "swapped weights": _weights_swapped,
    "scaled": functools.partial(_in_weight, _scaled),
    "rounded": functools.partial(_in_weight, _rounded),
    "stale": functools.partial(_in_weight, _stale),
    "never loaded": functools.partial(_in_weight, _never_loaded),
}
HARMLESS: dict[str, Kind] = {  # as a rule. The judge decides for these too.
    "same arithmetic": functools.partial(_in_code, _same_arithmetic),
    "needless copy": functools.partial(_in_code, functools.partial(_method_added, "clone")),
}
KINDS = CODE | CONSTANTS | CHECKPOINT | HARMLESS
