"""One step of a model, observed or plain, and the conditions under which any pass runs."""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any, Callable, ContextManager, Iterator, Mapping, Sequence, TypeVar

import torch

from ..arithmetic.float64_ops import Float64Ops
from ..arithmetic.host import OnHost
from ..arithmetic.widening import Widening
from ..base import compat, devices, nest
from ..base.micro_batches import in_micro_batches
from ..base.recording import Recording
from ..base.tensors import is_inexact, is_strided
from ..observe.dtype_constants import shared_epsilons
from ..observe.integer_ties import IntegerTies
from ..observe.library_paths import shared_paths
from ..observe.linear_algebra import LinearAlgebraWatch
from ..observe.observer import Listener, Observer
from ..observe.ops import OpWatch
from ..observe.plain_path import without_fast_path
from ..observe.results import Results
from ..protocol.executions import avoids_cudnn_attention
from ..protocol.formats import FORMATS
from ..protocol.journal import Journal
from ..protocol.keys import ROOT, CallId
from ..protocol.tokens import Continuation
from ..setup import attention, tf32
from .cpu_ops import CpuStandIn
from .loss import seeded_loss
from .paged_weights import as_recorded, replacing_gradients
from .placed_model import PlacedModel
from .randomness import portable_draws, without_fused_dropout
from .scoring import Scoring

_Stepper = TypeVar("_Stepper", bound="Stepper")


class _ForwardIsOver(Exception):
    pass


class _Attach(torch.autograd.Function):
    """Makes a tensor a non-leaf of the autograd graph without a copy, so the model may change it in place."""

    @staticmethod
    def forward(ctx: Any, root: torch.Tensor, holder: dict[str, torch.Tensor]) -> torch.Tensor:
        ctx.holder = holder
        return holder.pop("value")

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:  # type: ignore[override]
        ctx.holder["gradient"] = gradient
        return None, None


def attached(tensor: torch.Tensor) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The tensor, now requiring a gradient, and the dict in which that will arrive."""
    holder = {"value": tensor.detach()}
    with torch.enable_grad():
        return _Attach.apply(torch.zeros(1, requires_grad=True), holder), holder


@dataclass(frozen=True)
class Stepper:
    placed: PlacedModel
    journal: Journal
    input_gradients: bool = True  # take the gradient of every float input, not only the user's
    widens: bool = False  # it keeps the model's own casts from narrowing float64
    followed: Recording | None = None  # the recording that this side replays, if any
    is_reference: bool = False  # it gives reference values even if it follows no recording
    goes_on: bool = False  # go on past an op that raises, by running it on the CPU
    watches_ops: bool | None = None  # None: only if the model runs eagerly
    with_constants: bool = False  # exported layers hold their weights as constants
    most_moves: float = math.inf  # the limit on calls and ops in one pass
    announce: Callable[[Continuation], None] = field(default=lambda continuation: None)  # as in `Scoring`

    @property
    def candidate_dtype(self) -> str | None:
        return self.followed.header.dtype if self.followed else None

    @property
    def adds_input_gradients(self) -> bool:
        """Whether it asks for gradients that the user's own program does not."""
        given = nest.tensors_in(nest.packed(*self.placed.batch[:2]))
        return any(self._differentiates(n, t) and n not in self.placed.own_input_gradients for n, t in given)

    def ways_to_follow(self: _Stepper, recording: Recording | None) -> list[_Stepper]:
        """To try in turn: some code cannot take wider values than it asked for, and must run as it is."""
        ways = (True, False) if self.placed.setup.dtype == "float64" else (False,)
        return [replace(self, widens=widens, followed=recording, is_reference=True) for widens in ways]

    def _differentiates(self, name: str, given: torch.Tensor) -> bool:
        is_wanted = self.input_gradients or name in self.placed.own_input_gradients
        return is_wanted and self.placed.job.backward and is_inexact(given) and is_strided(given)

    def _was_float32(self, observer: Observer | None, tensor: torch.Tensor) -> bool:
        """Whether the candidate had this tensor in float32, by its trace entry or its call's dtypes."""
        if self.followed is None:
            return False
        theirs = self.followed.call(observer.current.id) if observer and observer.current else None
        dtypes = {*(theirs.dtypes or ()), *theirs.boundary_dtypes} & set(FORMATS) if theirs else set()
        # An aligned recording may hold the values of the candidate's model in float64.
        key = observer.seen_as(tensor) if observer and not self.followed.header.is_aligned else None
        if key in self.followed.entries and "float64" not in dtypes:  # `x.double()` has x's key only here
            return self.followed.entries[key]["dtype"] == "float32"
        return (dtypes or {self.followed.header.dtype}) == {"float32"}

    def _candidate_moved(self, observer: Observer | None) -> bool:
        """Whether the candidate changed a tensor's device: in the running call if known, else in any."""
        if self.followed and observer and observer.current and not self.followed.header.is_aligned:
            return self.followed.call(observer.current.id).changes_device
        return bool(self.followed and any(call.changes_device for call in self.followed.calls.values()))

    def observer(
        self, listener: Listener, units: Sequence[str], earlier_calls: Callable[[str], int] | None = None
    ) -> Observer:
        placed = self.placed
        return Observer(
            listener,
            placed.names,
            placed.device,
            self.journal,
            units,
            (placed.programs_with_constants if self.with_constants else placed.programs).for_call,
            earlier_calls,
            placed.unwatched.union(self.followed.header.unwatched if self.followed else ()),
            self._in_parts,
            self.followed.header.units if self.followed else (),
        )

    def _in_parts(self, model: Callable[..., Any]) -> Callable[..., Any]:
        if self.followed and self.followed.header.continuations:
            return Scoring(self.placed.model, model, self.followed.header.continuations, self.announce)
        whole = in_micro_batches(model, self.placed.micro_batches, self.placed.batch_layout)
        return self.placed.output_views.around(whole) if self.placed.output_views else whole

    @property
    def _loss(self) -> Callable[[Any, Any], torch.Tensor | None]:
        followed = self.followed
        if followed and followed.header.has_seeds:
            return seeded_loss({key.name: followed[key] for key in followed.entries if key.role == "seed"})
        return self.placed.loss

    @contextlib.contextmanager
    def conditions(
        self,
        module: torch.nn.Module,
        observer: Observer | None,
        handlers: Sequence[compat.OpHandler] = (),
        handed: Mapping[str, torch.Tensor] | None = None,
    ) -> Iterator[None]:
        """All the patches and op handlers that a pass over `module` runs under.

        `handed` are parameters that it gets as arguments.
        """
        placed, handlers = self.placed, list(handlers)
        is_eager = placed.execution.sees_ops if self.watches_ops is None else self.watches_ops
        with contextlib.ExitStack() as stack:
            if devices.of(placed.device).has_tf32:  # the model may set the switches, for this pass alone
                stack.enter_context(tf32.switched())
            if avoids_cudnn_attention(placed.setup):
                stack.enter_context(attention.without_cudnn())
            if (
                placed.device.type == "cpu"
                and placed.job.device != "cpu"
                and is_eager
                and compat.CAN_WATCH_OPS
            ):
                on_host = OnHost(functools.partial(self._candidate_moved, observer))
                stack.enter_context(on_host.active())
                handlers.append(on_host)
            if self.widens:
                stack.enter_context(compat.keeping_math_attention())
                widening = Widening(functools.partial(self._was_float32, observer))
                stack.enter_context(widening.active())
                handlers.insert(0, widening)
            if observer and self.followed and is_eager and placed.setup.dtype == "float64":
                stack.enter_context(without_fast_path(observer, self.followed))
            if (self.followed or self.is_reference) and placed.setup.dtype == "float64":
                handlers.append(Float64Ops(placed.ops_in_float32, self.followed, placed.job))
            if self.followed and placed.pager.is_in_use:
                rest = functools.partial(as_recorded, placed.pager, self.followed)
                stack.enter_context(replacing_gradients(placed.pager, placed.parameters_in(module), rest))
            if placed.draws in ("off", "no_dropout"):
                stack.enter_context(
                    portable_draws(placed.seed, placed.draws == "off", bool(placed.dropout_rates))
                )
            elif placed.draws == "unfused":
                stack.enter_context(without_fused_dropout(placed.note_fused_dropout))
            if observer is not None:
                stack.enter_context(observer.attached({**placed.parameters_in(module), **(handed or {})}))
                if observer.sees_ops:
                    stack.enter_context(shared_epsilons(observer, self.candidate_dtype))
                    stack.enter_context(shared_paths(observer))
                    handlers.insert(int(self.widens), OpWatch(observer, self.candidate_dtype))
                    handlers += [CpuStandIn(observer)] if self.goes_on else []
                if not (observer.sees_ops and is_eager):
                    stack.enter_context(LinearAlgebraWatch(observer, None).in_converted_code())
                    stack.enter_context(IntegerTies(observer).in_converted_code())
                elif not compat.CAN_WATCH_OPS:
                    stack.enter_context(LinearAlgebraWatch(observer, None).in_an_old_release())
            stack.enter_context(self.handling_ops(handlers if is_eager else ()))
            # A replay of an endless pass would never end either, so it has a limit.
            followed_for = (self.followed and self.followed.header.most_moves) or math.inf
            stack.enter_context(self.journal.one_pass(min(self.most_moves, followed_for)))
            yield

    def handling_ops(self, handlers: Sequence[compat.OpHandler]) -> ContextManager[Any]:
        return compat.handling_ops(handlers)

    def run_step(
        self,
        observer: Observer | None,
        before_backward: Callable[[], None] | None = None,
        handlers: Sequence[compat.OpHandler] = (),
        with_state: bool = True,
    ) -> Results:
        """A step from the model's initial state, on a fresh copy of the batch."""
        batch = self.placed.fresh_batch()
        self.placed.reset(self.placed.model)
        return self.step(batch, observer, before_backward, handlers, with_state)

    def run_forward(
        self, observer: Observer, resets: bool = True, handlers: Sequence[compat.OpHandler] = ()
    ) -> None:
        """Run only the forward pass and the loss."""

        def stop() -> None:
            raise _ForwardIsOver

        if resets:
            self.placed.reset(self.placed.model)
        with contextlib.suppress(_ForwardIsOver):
            self.step(self.placed.fresh_batch(), observer, stop, handlers, with_state=False)

    def step(
        self,
        batch: Any,
        observer: Observer | None,
        before_backward: Callable[[], None] | None,
        handlers: Sequence[compat.OpHandler],
        with_state: bool,
    ) -> Results:
        """Forward, loss and backward. Without `with_state`, the results leave the parameters out."""
        placed, wants_backward = self.placed, self.placed.job.backward
        args, kwargs, targets = batch
        holders: dict[str, dict[str, torch.Tensor]] = {}

        def differentiable(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if self._differentiates(name, tensor):
                tensor, holders[name] = attached(tensor)
            return tensor

        arguments = nest.mapped(nest.packed(args, kwargs), differentiable)
        args, kwargs = nest.unpacked(arguments)
        given = [name for name, _ in nest.tensors_in(arguments)]
        model = placed.model if observer else self._in_parts(placed.programs.for_call(CallId(ROOT, 0)))
        began = self.journal.moves
        with self.conditions(placed.model, observer, handlers), torch.set_grad_enabled(wants_backward):
            self.journal.write(call=[ROOT, 0], phase="forward")
            with compat.autocast(placed.device, placed.setup.autocast):
                output = model(*args, **kwargs)
                original = placed.output_views.original() if placed.output_views else output
                loss = (
                    self._loss(output if placed.loss.is_projection else original, targets)
                    if wants_backward
                    else None
                )
            devices.of(placed.device).finish_step()
            if before_backward:
                before_backward()
            if loss is not None and loss.requires_grad:
                self.journal.write(call=[ROOT, 0], phase="backward")
                if observer:
                    observer.begin_backward()
                loss.backward(placed.loss.gradient_of(loss))
                devices.of(placed.device).finish_step()
        if observer:
            self.journal.longest_step = max(self.journal.longest_step, self.journal.moves - began)
        changed = placed.changed_parameters() if with_state or placed.is_first_pass else {}
        placed.restore_after_each_pass(changed)
        results = self.results_of(observer, output, arguments, given, changed)
        results.add("loss", {"0": loss if placed.has_own_loss else None})
        results.add("grad_input", {name: holder.get("gradient") for name, holder in holders.items()})
        results.loss = loss.detach() if loss is not None and loss.requires_grad else None
        if observer and observer.listener.wants_results:
            observer.listener.results(results)
        return results

    def results_of(
        self,
        observer: Observer | None,
        output: Any,
        arguments: dict[Any, Any],
        given: Sequence[str],
        changed: dict[str, torch.Tensor],
    ) -> Results:
        """Gather a step's results. `given` names the tensors that `arguments` held before the step."""
        placed, inputs = self.placed, dict(nest.tensors_in(arguments))
        maker_of = observer.maker_of if observer else lambda value: CallId(ROOT, 0)
        results = Results(output, maker_of, placed.initial_parameter)
        results.has_backward = placed.source.has_backward
        results.add_gradients(placed.gradients())
        results.add("buffer", placed.compared_buffers())
        results.add("parameter", changed)
        results.add("input", {name: inputs.get(name) for name in given})
        return results
