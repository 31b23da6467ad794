"""A function as a module, with the modules and tensors that it closes over as its own.

Reproducers get a copy of this file, so it imports nothing of ours, and its annotations run on Python 3.7.
"""

import copy
import functools
import re
import sysconfig
import types
from collections import deque
from typing import Any, Callable, Dict, Iterator, List, Mapping, Set, Tuple

import torch

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLAIN = (type(None), bool, int, float, complex, str, bytes, type)
_ENDS = (*_PLAIN, torch.Tensor, torch.nn.Module)
_METHODS = (types.FunctionType, staticmethod, classmethod, property)


def _new_cell() -> Any:
    held = None
    cell = (lambda: held).__closure__[0]  # type: ignore[index]
    del cell.cell_contents
    return cell


CELL = type(_new_cell())


def words_in(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that the code may read, by name or through `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from words_in(constant)
        elif isinstance(constant, str):
            yield constant


def is_library_code(namespace: Mapping[str, Any]) -> bool:
    return str(namespace.get("__file__")).startswith(_LIBRARY_FOLDERS)


class Reach:
    """All that a callable can get at, as far as its code shows, up to the nearest modules and tensors."""

    def __init__(self, root: Any) -> None:
        self._root, self._words = root, {"__call__", "__getitem__", "__iter__"}
        known = -1
        # Only attributes that some code names are followed, so a trainer's data set stays out.
        while known < len(self._words):
            known = len(self._words)
            self._walk()

    def _walk(self) -> None:
        self.found: List[Tuple[str, Any]] = []  # each with the name by which the code knows it
        self._holders: Dict[int, List[int]] = {id(self._root): []}
        queue = deque([("", self._root)])
        while queue:
            name, value = queue.popleft()
            if isinstance(value, (torch.Tensor, torch.nn.Module)):
                self.found.append((re.sub(r"\W+", "_", name).strip("_") or "model", value))
            for label, child in self._children(value, name):
                if id(child) not in self._holders:
                    queue.append((label, child))
                self._holders.setdefault(id(child), []).append(id(value))

    def _children(self, value: Any, name: str) -> List[Tuple[str, Any]]:
        if isinstance(value, _ENDS):
            return []
        if isinstance(value, types.FunctionType):
            return self._of_function(value)
        if isinstance(value, types.MethodType):
            return [(name, value.__func__), (name, value.__self__)]
        if isinstance(value, CELL):
            return [] if value == _new_cell() else [(name, value.cell_contents)]
        if isinstance(value, functools.partial):
            names = getattr(getattr(value.func, "__code__", None), "co_varnames", ())
            names = (*names[isinstance(value.func, types.MethodType) :], *["argument"] * len(value.args))
            return [(name, value.func), *zip(names, value.args), *value.keywords.items()]
        if isinstance(value, (dict, list, tuple, deque)):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return [(f"{name}_{key}", item) for key, item in items if not isinstance(item, _PLAIN)]
        attributes = getattr(value, "__dict__", {})
        if isinstance(value, types.ModuleType) and (
            "__file__" not in attributes or is_library_code(attributes)
        ):
            return []
        for kind in type(value).__mro__:
            for word, member in vars(kind).items():
                if word in self._words and isinstance(member, _METHODS):
                    method = getattr(member, "fget", getattr(member, "__func__", member))
                    self._words.update(words_in(method.__code__) if hasattr(method, "__code__") else ())
        slots = [word for kind in type(value).__mro__ for word in vars(kind).get("__slots__", ())]
        named = [(word, getattr(value, word, None)) for word in slots if word in self._words]
        return named + [(word, item) for word, item in attributes.items() if word in self._words]

    def _of_function(self, function: Any) -> List[Tuple[str, Any]]:
        code, defaults = function.__code__, function.__defaults__ or ()
        words = dict.fromkeys(words_in(code))
        self._words.update(words)
        scope = {} if is_library_code(function.__globals__) else function.__globals__
        return [
            *zip(code.co_freevars, function.__closure__ or ()),
            *zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults),
            *(function.__kwdefaults__ or {}).items(),
            *((word, scope[word]) for word in words if word in scope),
        ]

    def rebound(self, replacements: Mapping[int, Any]) -> Any:
        """A copy of the callable that uses `replacements`, by id, in place of its modules and tensors."""
        made = {id(v): replacements[id(v)] for _, v in self.found if replacements.get(id(v), v) is not v}
        on_the_way: Set[int] = set()
        queue = list(made)
        while queue:
            holders = set(self._holders[queue.pop()]) - on_the_way
            on_the_way |= holders
            queue += holders
        return _Rebinding(made, on_the_way, self._words).of(self._root)


class Copier:
    """Copies functions and their cells, which `copy` only shares. `of` gives what they then hold."""

    _made: Dict[int, Any]  # by the original's id

    def of(self, value: Any) -> Any:
        raise NotImplementedError

    def _cell(self, old: Any) -> Any:
        new = self._made[id(old)] = _new_cell()
        if old != new:  # or its name is not yet bound
            new.cell_contents = self.of(old.cell_contents)
        return new

    def _function_in(self, scope: Dict[str, Any], old: Any) -> Any:
        cells = tuple(map(self.of, old.__closure__ or ()))
        if id(old) in self._made:  # one of its cells holds it
            return self._made[id(old)]
        new = self._made[id(old)] = types.FunctionType(old.__code__, scope, old.__name__, None, cells)
        new.__defaults__ = old.__defaults__ and tuple(map(self.of, old.__defaults__))
        new.__kwdefaults__ = old.__kwdefaults__ and {k: self.of(v) for k, v in old.__kwdefaults__.items()}
        for name in ("__qualname__", "__module__", "__annotations__"):
            setattr(new, name, getattr(old, name))
        vars(new).update({name: self.of(item) for name, item in vars(old).items()})
        return new


class _Rebinding(Copier):
    """Copies what leads to a replaced object, and shares all else."""

    def __init__(self, made: Dict[int, Any], on_the_way: Set[int], words: Set[str]) -> None:
        self._made, self._changing, self._words = made, {*made, *on_the_way}, words
        self._scopes: Dict[int, Dict[str, Any]] = {}

    def of(self, value: Any) -> Any:
        if id(value) in self._changing and id(value) not in self._made:
            self._made.setdefault(id(value), self._copy(value))
        return self._made.get(id(value), value)

    def _copy(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(self.of(value.__func__), self.of(value.__self__))
        if isinstance(value, functools.partial):
            keywords = {name: self.of(item) for name, item in value.keywords.items()}
            return type(value)(self.of(value.func), *map(self.of, value.args), **keywords)
        if isinstance(value, tuple):
            return getattr(value, "_make", type(value))(map(self.of, value))
        if isinstance(value, CELL):
            return self._cell(value)
        # Each of the rest is noted before it is filled, since it may lead back to itself.
        new: Any
        if isinstance(value, (dict, list, deque)):
            new = self._made[id(value)] = copy.copy(value)
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                new[key] = self.of(item)
        else:
            is_module = isinstance(value, types.ModuleType)
            new = self._made[id(value)] = types.ModuleType(value.__name__) if is_module else copy.copy(value)
            for word in self._words.intersection(getattr(value, "__slots__", ())):
                object.__setattr__(new, word, self.of(getattr(value, word, None)))
            for word, item in getattr(value, "__dict__", {}).items():
                vars(new)[word] = self.of(item)
        return new

    def _function(self, old: Any) -> Any:
        scope = old.__globals__
        moved = [w for w in words_in(old.__code__) if id(scope.get(w)) in self._changing]
        if moved:
            # With a `__name__`, torch.compile would read the globals from the module of that name.
            scope = self._scopes.setdefault(id(scope), {k: v for k, v in scope.items() if k != "__name__"})
        new = self._function_in(scope, old)
        scope.update({word: self.of(old.__globals__[word]) for word in moved})
        return new


def state_in(module: torch.nn.Module) -> List[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def adopt(owner: torch.nn.Module, function: Any, constants_too: bool = True) -> Any:
    """Register in `owner` what the function reaches and the owner lacks. Returns the function to call then.

    Without `constants_too`, it takes only what has a weight.
    """
    reach = Reach(function)
    modules = [(name, each) for name, each in reach.found if isinstance(each, torch.nn.Module)]
    taken = {id(each) for each in owner.modules()}
    inner = {id(below) for _, each in modules for below in each.modules() if below is not each}
    for name, module in modules:
        is_wanted = constants_too or any(True for _ in module.parameters())
        if is_wanted and id(module) not in taken | inner and all(m is not owner for m in module.modules()):
            owner.add_module(_free_name(owner, name), module)
    taken = {id(tensor) for each in (owner, *(module for _, module in modules)) for tensor in state_in(each)}
    replacements: Dict[int, Any] = {}
    for name, tensor in reach.found:
        if not isinstance(tensor, torch.Tensor) or id(tensor) in taken or tensor.layout != torch.strided:
            continue
        if isinstance(tensor, torch.nn.Parameter):
            owner.register_parameter(_free_name(owner, name), tensor)
        elif tensor.requires_grad:  # also one that was computed: its graph is not ours to go through
            replacements[id(tensor)] = torch.nn.Parameter(tensor.detach())
            owner.register_parameter(_free_name(owner, name), replacements[id(tensor)])
        elif constants_too:
            name = _free_name(owner, name)
            owner.register_buffer(name, tensor)
            if hasattr(owner, "_non_persistent_buffers_set"):  # it is part of the formula
                owner._non_persistent_buffers_set.add(name)
    return reach.rebound(replacements)


def _free_name(owner: torch.nn.Module, name: str) -> str:
    while hasattr(owner, name):
        name += "_"
    return name


class Closure(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def adopting(self) -> Any:
        self.function = adopt(self, self.function)
        modes = [child.training for child in self.children()]
        self.training = any(modes) or not modes
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """`to` puts new tensors in the buffers' places, and the function has to see those."""
        before = [*self._parameters.values(), *self._buffers.values()]
        super()._apply(*args, **kwargs)
        after = [*self._parameters.values(), *self._buffers.values()]
        moved = {id(old): new for old, new in zip(before, after) if old is not new}
        if moved:
            self.function = Reach(self.function).rebound(moved)
        return self


class WithLoss(torch.nn.Module):
    """A model beside the weights of its loss, which each side has to convert, share and reset too."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, model.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


def with_weights_of(loss: Any, model: torch.nn.Module) -> Tuple[torch.nn.Module, Any]:
    """The model and the loss to use. If the loss has weights of its own, a `WithLoss` holds them too."""
    both = WithLoss(model)
    loss = adopt(both, loss, constants_too=False)
    return (both if len(list(both.parameters())) > len(list(model.parameters())) else model), loss
