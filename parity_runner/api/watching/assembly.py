"""Turning an excerpt of the tape into a `Program`, with the loop's own inputs and results."""

import functools
import itertools
import os
import types
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ...worker.base import compat, nest
from .entry import CALL, GIVEN, Entry, Name
from .excerpt import Excerpt
from .finite import are_equal
from .module_state import ModuleState
from .program import Attribute, Line, Op, Part, Program, Script

MODEL = "(root)"  # the model is one layer among the loop's lines, and has the name that tables give a root


class Assembly:
    """Builds `program`, its `inputs`, and the `results` that the loop got for the program's outputs.

    The program holds the user's own modules, so build and use it inside `Excerpt.as_it_began`.
    """

    def __init__(self, excerpt: Excerpt) -> None:
        self._entries, self._left_out = excerpt.included, excerpt.outputs_left_out
        model = excerpt.model
        self._modules = _named_modules(model, excerpt.states)
        self._weights, self._weight_names = _named_weights(model, self._modules, self._entries)
        self._script = Script([], [], {}, {})
        self._functions: dict[str, Any] = {}
        self._numbers: dict[Any, int] = {}
        self._gives: dict[Entry, dict[Name, int]] = {entry: {} for entry in self._entries}
        self.inputs: list[torch.Tensor] = []
        self.input_of: dict[Any, int] = {}  # the position of each given entry, and of each leaf among them
        self.results = dict(excerpt.results)
        self._script.results = {
            name: self._number_of(use.entry, use.name) for name, use in excerpt.roots.items()
        }
        self._add_outputs_of_calls()
        self._add_steps([self._placed(entry) for entry in self._entries if entry.op])
        self.program = Program(self._script, self._modules, self._weights)
        vars(self.program).update(self._functions)

    def _key_of(self, entry: Entry, name: Name) -> Any:
        """What identifies a value. All uses of one leaf are one value, unless the loop changed the leaf."""
        if entry in self._left_out:
            return entry, name
        if entry.original is None or entry.values is None:
            return (entry, name) if entry.original is None else entry.original
        uses = (each for each in self._entries if each.original is entry.original)
        return next(each for each in uses if each is entry or are_equal(each.values, entry.values))

    def _number_of(self, entry: Entry, name: Name) -> int:
        """The value's number in the program. A new one is registered as a weight, an input or an output."""
        key = self._key_of(entry, name)
        if key in self._numbers:
            return self._numbers[key]
        number = self._numbers[key] = len(self._numbers)
        leaf = None if entry in self._left_out else entry.original
        if leaf in self._weight_names:
            self._script.weights[number] = self._weight_names[leaf]
        elif entry.kind == GIVEN or entry in self._left_out:
            values = self._left_out[entry][name] if entry.values is None else entry.values
            self.input_of[entry if leaf is None else leaf] = len(self.inputs)
            self.inputs.append(values.detach().requires_grad_(leaf is not None))
            self._script.given.append((number, leaf is not None))
        else:
            self._gives[entry][name] = number
        return number

    def _add_outputs_of_calls(self) -> None:
        """Make each call's outputs results of the program, to be compared with the loop's own.

        An output that the loop has since overwritten in place has nothing to be compared with.
        """
        names = {id(module): name for name, module in self._modules.items()}
        counts: Counter[str] = Counter()
        for entry in (entry for entry in self._entries if entry.outputs):
            module = (
                names.get(id(entry.states[0].module), "")
                if entry.states
                else os.path.basename(entry.source or "")
            )
            counts[module] += 1
            for name in (name for name in entry.outputs if isinstance(name, str)):
                label = f"{name} of {module}" + (f", call {counts[module]}" if counts[module] > 1 else "")
                self._script.results[label] = self._number_of(entry, name)
                if (values := entry.intact(name)) is not None:
                    self.results[label] = values

    def _placed(self, entry: Entry) -> tuple[Entry, Op]:
        """A copy of the entry's op, which knows the numbers of the values that it takes and gives."""
        assert entry.op
        takes = {
            name: (self._number_of(use.entry, use.name), use.has_graph) for name, use in entry.inputs.items()
        }
        op = replace(entry.op, takes=takes, gives=self._gives[entry], settings=[], frozen=[])
        if entry.states:
            op.arguments = nest.mapped(op.arguments, self._kept, (types.FunctionType, functools.partial))
        for state in entry.states:
            op.frozen += [
                self._weight_names[w]
                for w, trained in state.trained.items()
                if w.requires_grad and not trained
            ]
            for module, snapshot in state.snapshots.items():
                first = next(s for e in self._entries for s in e.states if module in s.snapshots)
                op.settings += [] if first is state else [(module, *each) for each in snapshot.settings()]
        return entry, op

    def _kept(self, name: str, function: Any) -> Attribute:
        attribute = Attribute(f"function_{len(self._functions)}")
        self._functions[attribute.name] = function
        return attribute

    def _add_steps(self, ops: list[tuple[Entry, Op]]) -> None:
        """Each line of the loop becomes a layer, so that a culprit there is named by its line."""
        last_use = {
            number: position for position, (_, op) in enumerate(ops) for number, _ in op.takes.values()
        }
        last_use |= dict.fromkeys(self._script.results.values(), len(ops))

        def conditions(position: int) -> Any:
            entry, op = ops[position]
            stands_alone = entry.states or entry.takes_gradients or op.random
            return position if stands_alone else (op.source, op.grad_enabled, op.autocast)

        for _, group in itertools.groupby(range(len(ops)), conditions):
            positions = list(group)
            entry, first = ops[positions[0]]
            if entry.kind == CALL or entry.states or entry.takes_gradients:
                self._script.steps.append(first)
                continue
            name = os.path.basename(first.source or "the loop")
            line = self._modules.setdefault(name, Line())
            assert isinstance(line, Line)
            part = Part(name, len(line.parts), [ops[position][1] for position in positions])
            made = [number for op in part.operations for number in op.gives.values()]
            taken = dict.fromkeys(number for op in part.operations for number, _ in op.takes.values())
            part.takes = [number for number in taken if number not in made]
            part.gives = [number for number in made if last_use.get(number, -1) > positions[-1]]
            line.parts.append(part)
            self._script.steps.append(part)


def _named_modules(model: torch.nn.Module, states: list[ModuleState]) -> dict[str, torch.nn.Module]:
    """Name the program's modules: parts of the model as the model does, and others by their class."""
    own = {id(module): name for name, module in model.named_modules()}
    called = list(dict.fromkeys(state.module for state in states))
    named: dict[str, torch.nn.Module] = {}
    for module in (each for each in [*called, *map(compat.compiled_module_in, called)] if id(each) in own):
        name = own[id(module)]
        # A scripted module is copied whole, so its layers cannot stand beside it too.
        layers = {} if name or isinstance(model, torch.jit.ScriptModule) else dict(model.named_children())
        named |= {**layers, name or MODEL: module}
    for module in (each for each in called if id(each) not in own):
        kind = type(module).__name__
        names = (f"{kind}_{count}" if count > 1 else kind for count in itertools.count(1))
        named[next(name for name in names if name not in {*named, *own.values()})] = module
    return named


def _named_weights(
    model: torch.nn.Module, modules: Mapping[str, torch.nn.Module], entries: list[Entry]
) -> tuple[dict[str, torch.Tensor], dict[Any, str]]:
    """The weights that the program must hold itself, outside its modules, and the names of all weights."""
    own: dict[Any, str] = {weight: name for name, weight in model.named_parameters()}
    held: dict[str, torch.Tensor] = dict(model.named_parameters(recurse=False)) if MODEL in modules else {}
    names: dict[Any, str] = {weight: name for name, weight in held.items()}
    for prefix, module in modules.items():
        for name, weight in module.named_parameters(prefix):
            names.setdefault(weight, name)
    for used in (entry.original for entry in entries):
        if isinstance(used, torch.nn.Parameter) and used not in names:
            names[used] = own.get(used, f"outside_the_model_{len(held)}")
            held[names[used]] = used
    return held, names
