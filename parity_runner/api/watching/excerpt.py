"""The part of a tape that some tensors came from."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch

from ...wording import source_line
from ...worker.base.tensors import dense
from ..random_state import RandomState
from .entry import CALL, GIVEN, Entry, Name, Use
from .finite import are_equal
from .iterators import replaying
from .module_state import ModuleState, Weights, as_they_began
from .outside_state import OutsideState
from .program import Op

_MIXED_WEIGHTS = (
    "One loss uses the same weights from before and after an update, which a check cannot repeat."
)


class Excerpt:
    """The entries that its `roots`, such as a loss, were computed from.

    A call that no gradient passes through, such as a teacher's, is *left out*: its outputs become inputs of
    the excerpt, and the call is checked separately.
    """

    def __init__(self, model: torch.nn.Module, whole: Entry | None = None) -> None:
        """`whole` is a call that must not be left out."""
        self.model, self._whole = model, whole
        self.entries: dict[Entry, bool] = {}  # and whether its graph is needed
        self.roots: dict[str, Use] = {}
        self.results: dict[str, torch.Tensor] = {}  # as the loop had them, by the program's names
        self.outputs_left_out: dict[Entry, dict[Name, torch.Tensor]] = {}

    @classmethod
    def of_call(cls, model: torch.nn.Module, call: Entry) -> "Excerpt":
        excerpt = cls(model, call)
        excerpt._take(call, False)
        return excerpt

    def add(self, name: str, use: Use, values: torch.Tensor | None = None) -> None:
        """Add a root, and every entry that it came from. `values` is what the loop got for it."""
        self.roots[name] = use
        if values is not None:
            self.results[name] = values
        for entry in use.makers:
            self._take(entry, use.has_graph)

    def _take(self, first: Entry, needs_graph: bool) -> None:
        pending = [(first, needs_graph)]
        while pending:
            entry, needs_graph = pending.pop()
            if entry in self.entries and self.entries[entry] >= needs_graph:
                continue
            self.entries[entry] = needs_graph
            self.outputs_left_out.pop(entry, None)
            if not needs_graph and self._leave_out(entry):
                continue
            if entry.behind and entry.behind not in self.roots.values():
                self.add(f"leaf {len(self.roots)}", entry.behind, entry.values)
            needs_graph |= entry.takes_gradients
            for use in entry.inputs.values():
                pending += [(each, needs_graph and use.has_graph) for each in use.makers]

    def _leave_out(self, entry: Entry) -> bool:
        """Leave a call out if copies of its outputs can stand in for it. Returns whether they can.

        So too a weight that was read only for its values, and has changed since.
        """
        if entry.kind == GIVEN and entry.original is not None and entry.original in entry.weights:
            values = entry.weights[entry.original]
            if values.shape == entry.original.shape and not are_equal(values, entry.original):
                self.outputs_left_out[entry] = {"0": values}
                return True
        intact = {name: tensor for name in entry.outputs if (tensor := entry.intact(name)) is not None}
        if entry.kind != CALL or entry.writes or entry is self._whole or len(intact) < len(entry.outputs):
            return False
        self.outputs_left_out[entry] = {name: tensor.clone() for name, tensor in intact.items()}
        return True

    @property
    def left_out(self) -> list[Entry]:
        return sorted(
            (each for each in self.outputs_left_out if each.kind == CALL), key=lambda entry: entry.number
        )

    @property
    def included(self) -> list[Entry]:
        return sorted(self.entries.keys() - self.outputs_left_out.keys(), key=lambda entry: entry.number)

    @property
    def ops(self) -> list[Op]:
        return [entry.op for entry in self.included if entry.op]

    @property
    def states(self) -> list[ModuleState]:
        return [state for entry in self.included for state in entry.states]

    @property
    def leaves(self) -> list[torch.Tensor]:
        """The tensors whose `.grad` a backward pass through the excerpt may set."""
        given = (entry.original for entry in self.included if entry.original is not None)
        weights = (weight for state in self.states for weight, trained in state.trained.items() if trained)
        return [each for each in dict.fromkeys([*weights, *given]) if each.is_leaf and each.requires_grad]

    @property
    def obstacles(self) -> list[str]:
        """A sentence for each reason why running the excerpt would not repeat what the loop did."""
        found = [
            f"A tensor that is used at {source_line(entry.source)} {entry.obstacle}"
            for entry, needs_graph in self.entries.items()
            if entry.obstacle and (needs_graph or entry.original is None)
        ]
        first: dict[torch.Tensor, Entry] = {}
        for entry in self.included:
            for weight, values in entry.weights.items():
                earliest = first.setdefault(weight, entry)
                if earliest.step != entry.step and earliest.weights[weight] is not values:
                    return [*found, _MIXED_WEIGHTS]
        return found

    @property
    def scale_of_inner_gradients(self) -> float:
        """The scaler's factor in gradients that the loop took with `autograd.grad` from a scaled loss."""
        taken = (use for entry in self.included if entry.takes_gradients for use in entry.inputs.values())
        return next((use.entry.scale for use in taken if use.entry.scale), 1.0)

    @property
    def has_work(self) -> bool:
        return any(entry.op for entry in self.entries)

    @property
    def autocast(self) -> str | None:
        return next((op.autocast for op in self.ops if op.autocast), None)

    @contextlib.contextmanager
    def as_it_began(self, leaves: Iterable[torch.Tensor] = ()) -> Iterator[Callable[[], None]]:
        """Put the user's modules back as the excerpt's calls found them. On leaving, undo all changes.

        Yields a function to call before each pass, which puts back what a copy shares with the loop.
        """
        entries = self.included
        weights: Weights = {w: old for entry in reversed(entries) for w, old in entry.weights.items()}
        generators = [each for op in self.ops if op.random for each in op.random.generators]
        found = [entry.outside for entry in entries if entry.outside]

        def rewind() -> None:
            for outside in reversed(found):
                outside.rewind()
            rewind_iterators()

        with contextlib.ExitStack() as undo:
            for device in {op.device for op in self.ops}:
                undo.callback(RandomState(device, generators).restore)
            undo.enter_context(as_they_began(self.states, weights, [*self.leaves, *leaves]))
            functions = [each for entry in entries for each in entry.functions()]
            undo.callback(OutsideState(functions, lambda tensor: dense(tensor).clone(), found).restore)
            variables = [each for entry in entries for each in entry.variables()]
            taken = [entry.taken for entry in entries if entry.taken]
            rewind_iterators = undo.enter_context(replaying(variables, taken))
            yield rewind
