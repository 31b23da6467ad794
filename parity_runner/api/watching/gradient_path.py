"""The way from a backward pass to the update: accumulation, unscaling, clipping, and the loop's own edits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...judge.evidence import Finding
from ...wording import number, some_names
from ...worker.base import compat, nest
from ...worker.base.frames import source_line
from ...worker.base.tensors import dense, dtype_name, is_readable, is_strided, on_cpu
from ...worker.protocol import thresholds
from ...worker.protocol.formats import Precision
from ...worker.training.allowance import Roundings
from ...worker.training.clipping import roundings_of_clipping
from ...worker.training.update_record import CLIPPED
from .assembly import Assembly
from .backward_pass import BackwardPass
from .entry import GIVEN, Use
from .excerpt import Excerpt
from .findings import StepFindings
from .finite import are_equal, are_finite
from .tape import Tape

_UNSCALE_FIRST = "Call the scaler's `unscale_` first."
_UNSEEN_EDIT = (
    "{} changed in a way that could not be followed, such as in a hook, a compiled function, an array or "
    "a flat buffer that it is part of. Apply torch's own ops to the tensor itself, or give it to a "
    "torch.optim.Optimizer that is not compiled."
)
_STILL_SCALED = "It is {:g} times the loss's gradient. Use the scaler for both `backward` and `step`."
_EDITED = "It was changed while it was still scaled by {:g}, and is off by {} of its size. " + _UNSCALE_FIRST
_PARTLY_SCALED = "Only part of the loss went through the scaler. Scale the sum of all its terms."
_SCALED_PENALTY = "The loss uses gradients of a scaled loss. Divide those by the scaler's `get_scale()`."
_TWO_SCALES = "It adds up gradients that were scaled by {:g} and by {:g}."
_BY_NUMBERS = "The loop changes scaled gradients by numbers that it took from them. " + _UNSCALE_FIRST
_MAY_ALLOW = "The loop edits scaled gradients, and may or may not allow for the scale. " + _UNSCALE_FIRST
_STALLED = "Its sum over the batches is {:.0%} off in {}. Add them up in float32."
_CARRIED = "{} still held a gradient from before this step, and the update took the sum."
_RANKS = "The sum of the gradients over the ranks was taken as given."


@dataclass
class _Gradient:
    """What is known of one weight's `.grad`."""

    start: Use | None = None  # the tape's copy of it, from when it was last checked
    tensor: torch.Tensor | None = None  # `.grad` itself, since the tape holds tensors only weakly
    scale: float | None = None  # the scaler's factor in it. None if it is empty, or from an earlier step.
    total: torch.Tensor | None = None  # the sum over the batches in float32, if its own dtype is narrow
    # Reported only if an optimizer uses the gradient. A GAN leaves gradients in its critic, and drops them.
    faults: list[tuple[Finding, str, str | None]] = field(default_factory=list)
    is_edited: bool = False  # by the loop's own code, which may have unscaled it
    is_unseen: bool = False  # it was changed by code that is not on the tape
    is_carried: bool = False  # it had values from before this step

    @property
    def values(self) -> torch.Tensor | None:
        return self.start and self.start.entry.values

    def add_scaling_fault(self, detail: str, op: str, source: str | None) -> None:
        self.faults.append((Finding("mismatch", "scaled", detail), op, source))

    def divide(self, scale: float) -> None:
        self.scale = self.scale and self.scale / scale
        self.total = None if self.total is None else self.total / scale


class GradientPath:
    """Follows each `.grad` through one step, and checks every change to it."""

    def __init__(
        self,
        tape: Tape,
        model: torch.nn.Module,
        findings: StepFindings,
        check_edits: Callable[[Excerpt], None],
    ) -> None:
        self._tape, self._model, self._findings, self._check_edits = tape, model, findings, check_edits
        self._gradients: dict[torch.Tensor, _Gradient] = {}
        self._weights: dict[torch.Tensor, Use] = {}  # that the loop may update by hand
        self._seed_scale = 1.0
        self.knows_scale = False  # the loop has called `get_scale()`, and so may allow for the scale itself

    @property
    def has_gradients(self) -> bool:
        """Whether a parameter holds a gradient of this step that no update has used yet."""
        return any(
            isinstance(weight, torch.nn.Parameter) and weight.grad is not None for weight in self._gradients
        )

    @property
    def copies(self) -> dict[torch.Tensor, torch.Tensor | None]:
        """Of each weight's `.grad`, from when it was last checked."""
        return {weight: own.values for weight, own in self._gradients.items()}

    def forget_gradients(self) -> None:
        self._gradients.clear()

    def leads_to(self, weight: torch.Tensor) -> bool:
        return weight.grad is not None and (weight in self._gradients or self._tape.knows(weight.grad))

    def before_backward(self, seen: BackwardPass) -> None:
        self._seed_scale = self._scale_in(seen.seeding)
        if seen.seeding.has_work:
            self._check_edits(seen.seeding)
        self._settle()
        for leaf in filter(is_readable, seen.leaves):
            if leaf not in self._gradients:
                self._follow(leaf).is_carried = _has_values(leaf.grad)

    def _scale_in(self, excerpt: Excerpt) -> float:
        """The scaler's factor in the gradients that the excerpt computes from."""
        origins = (
            own.scale for own in self._gradients.values() if own.start and own.start.entry in excerpt.entries
        )
        return next(filter(None, origins), excerpt.scale_of_inner_gradients)

    def after_backward(self, seen: BackwardPass, is_summed_over_ranks: bool) -> None:
        scales = seen.scales()
        scale, complaint = max(scales) * self._seed_scale, None
        if len(scales) > 1:
            complaint = _PARTLY_SCALED
        elif seen.excerpt.scale_of_inner_gradients != 1:
            complaint = _SCALED_PENALTY
        for leaf, added in seen.gradients.items():
            if leaf not in self._gradients:
                continue
            own = self._gradients[leaf]
            detail = complaint if own.scale in (None, scale) else _TWO_SCALES.format(own.scale, scale)
            if detail and not self.knows_scale:
                own.add_scaling_fault(detail, "backward", source_line())
            own.scale = scale
            if not is_summed_over_ranks and leaf.grad is not None and are_finite([own.values, added]):
                self._check_sum(leaf, own, added)
            self._follow(leaf)
        if is_summed_over_ranks:
            self._findings.note(_RANKS)

    def _check_sum(self, leaf: torch.Tensor, own: _Gradient, added: torch.Tensor) -> None:
        """Check that the backward pass left the old gradient plus `added` in `.grad`."""
        assert leaf.grad is not None
        true = _wide(added) + (0 if own.values is None else _wide(own.values))
        if compat.accumulation_hooks_of(leaf):
            own.is_unseen |= not torch.equal(on_cpu(leaf.grad), true.to(on_cpu(leaf.grad).dtype))
            return
        if not torch.equal(_wide(leaf.grad), true) and are_finite([true.to(dense(added).dtype)]):
            self._findings.gradient(leaf, true, _roundings(added), "AccumulateGrad", source_line())
        if _roundings(added).precision.is_narrow:
            own.total = true.float() if own.total is None else own.total + on_cpu(added)

    def check_norm(self, gradients: list[torch.Tensor], norm: float, found: float) -> None:
        owners = (
            weight for weight, own in self._gradients.items() if any(own.tensor is g for g in gradients)
        )
        weight = next(owners, None)
        if weight is None or not are_finite(gradients):
            return
        true = _total_size(gradients, norm)
        allowed = max(
            roundings_of_clipping(map(on_cpu, gradients))(dtype_name(dense(each))).factor
            for each in gradients
        )
        if not abs(found - true) <= thresholds.MARGIN * allowed * true:
            detail = f"The norm of the gradients is given as {number(found)}, and is {number(true)}."
            self._findings.fault(
                weight, CLIPPED, "", Finding("mismatch", "norm", detail), "get_total_norm", source_line()
            )

    def clip(
        self,
        run: Callable[[], Any],
        weights: list[torch.Tensor],
        limit: float,
        norm: float | None,
        size: float | None = None,
    ) -> None:
        """Call `run`, which clips the gradients, and compare them with the formula in float64.

        `norm` is the norm's order, or None for clipping by value. `size` is the total norm, if the loop has
        computed that itself.
        """
        weights = [weight for weight in weights if weight.grad is not None]
        op = "clip_grad_value_" if norm is None else "clip_grad_norm_"
        self._settle(weights)
        given = [each for weight in weights if (each := self._gradients[weight].values) is not None]
        if not run():
            return
        if given and len(given) == len(weights) and are_finite(given) and math.isfinite(limit + (size or 0)):
            roundings = roundings_of_clipping(map(on_cpu, given) if norm and size is None else ())
            size = _total_size(given, norm or math.inf) if size is None else size
            for weight, values in zip(weights, map(_wide, given), strict=True):
                true = values * min(1.0, limit / (size + 1e-6)) if norm else values.clamp(-limit, limit)
                if true.numel():
                    self._findings.gradient(
                        weight, true, roundings(dtype_name(dense(weight))), op, source_line()
                    )
                self._note_scaled_clip(self._gradients[weight], limit, size, op)
        for weight in weights:
            self._follow(weight).total = None

    def _note_scaled_clip(self, own: _Gradient, limit: float, size: float, op: str) -> None:
        scale = own.scale or 1.0
        if scale == 1 or size <= limit * min(1.0, scale) or (self.knows_scale and _is_typed(limit / scale)):
            return
        if self.knows_scale and not _is_typed(limit):
            self._findings.gap(_MAY_ALLOW)
        else:
            detail = f"It was clipped while it was still scaled by {scale:g}. {_UNSCALE_FIRST}"
            own.add_scaling_fault(detail, op, source_line())

    def unscale(self, run: Callable[[], Any], weights: list[torch.Tensor], scale: float) -> None:
        weights = [weight for weight in weights if weight.grad is not None]
        self._settle(weights)
        if not run():
            return
        for weight in weights:
            own = self._gradients[weight]
            if own.values is not None and own.values.numel() and are_finite([own.values]):
                self._findings.gradient(
                    weight, _wide(own.values) / scale, _roundings(own.values), "unscale_", source_line()
                )
            own.divide(scale)
            self._follow(weight)

    def before_update(self, weights: list[torch.Tensor], unscales_by: float | None) -> None:
        """Report the faults of the gradients that an optimizer is about to use.

        `unscales_by` is the scale, if the optimizer is a fused one that does the unscaling itself.
        """
        weights = [weight for weight in weights if weight.grad is not None]
        self._settle(weights)
        for weight, own in ((weight, self._gradients[weight]) for weight in weights):
            self._check_total(weight, own)
            own.divide(unscales_by or 1.0)
            if not math.isclose(own.scale or 1.0, 1) and not (self.knows_scale and own.is_edited):
                own.add_scaling_fault(_STILL_SCALED.format(own.scale), "step", source_line())
            for finding, op, source in own.faults[:1]:
                self._findings.fault(weight, CLIPPED, "", finding, op, source)
        if unseen := [self._findings.name_of(w) for w in weights if self._gradients[w].is_unseen]:
            self._findings.gap(_UNSEEN_EDIT.format(f"The gradient of {some_names(unseen)}"))
        if carried := [self._findings.name_of(w) for w in weights if self._gradients[w].is_carried]:
            self._findings.note(_CARRIED.format(some_names(carried)))
        self._tape.forget(own.tensor for own in map(self._gradients.pop, weights) if own.tensor is not None)

    def _check_total(self, weight: torch.Tensor, own: _Gradient) -> None:
        """Detect a sum over batches that stalls in a narrow dtype, though each addition is right."""
        if own.total is not None and own.values is not None and bool(own.total.any()):
            error = float((_wide(own.values) - own.total).norm() / own.total.norm())
            if math.inf > error > thresholds.STALLED_RMS:
                detail = _STALLED.format(error, dtype_name(own.values))
                own.faults.append((Finding("precision_loss", "accumulator", detail), "AccumulateGrad", None))

    # What the loop does by hand

    def follow_weights(self) -> None:
        """After a backward pass, start recording ops on the weights, such as `w -= lr * w.grad`."""
        others = (leaf for leaf in self._gradients if isinstance(leaf, torch.nn.Parameter))
        trained = [
            weight
            for weight in dict.fromkeys([*self._model.parameters(), *others])
            if weight.requires_grad and is_strided(weight) and not torch.nn.parameter.is_lazy(weight)
        ]
        self._weights = {weight: self._tape.follow(weight) for weight in trained}

    def check_weights(self, is_the_update: bool) -> bool:
        """Check what the loop has done to the weights since `follow_weights`, and return whether any moved.

        A change that is not on the tape is a gap only if `is_the_update`. A loop that has an optimizer may
        just have loaded or restored the weight.
        """
        excerpt, unseen = Excerpt(self._model), []
        for weight, start in self._weights.items():
            if not are_equal(weight, start.entry.values):
                name, use = self._findings.name_of(weight), self._tape.use_of(weight, as_values=True)
                if _is_computed(use):
                    excerpt.add(name, use, weight.detach().clone())
                else:
                    unseen.append(name)
        self._tape.forget(self._weights)
        self._weights = {}
        if unseen and is_the_update:
            self._findings.gap(_UNSEEN_EDIT.format(some_names(unseen)), "update")
        if excerpt.roots:
            self._check_edits(excerpt)
        return bool(excerpt.roots or unseen)

    def _settle(self, wanted: Sequence[torch.Tensor] = ()) -> None:
        """Check the loop's own edits of the gradients since the last call, and start following `wanted`."""
        excerpt, edited = Excerpt(self._model), []
        for weight in dict.fromkeys([*self._gradients, *wanted]):
            own, now = self._gradients.setdefault(weight, _Gradient()), weight.grad
            if now is not None and now is own.tensor and are_equal(now, own.values):
                continue
            if now is None or not _has_values(now):
                self._gradients[weight] = _Gradient()
            elif _is_computed(use := self._tape.use_of(now)):
                excerpt.add(
                    f"{self._findings.name_of(weight)}.grad",
                    use._replace(has_graph=False),
                    now.detach().clone(),
                )
                edited.append(weight)
            elif not are_equal(now, own.values):
                own.is_unseen = True
        if edited and are_finite(excerpt.results.values()):
            self._check_scaled_edits(excerpt, edited)
            self._check_edits(excerpt)
        scale = self._scale_in(excerpt)
        for own in map(self._gradients.__getitem__, edited):
            own.total, own.is_edited, own.scale = None, True, own.scale or scale
        for weight, own in self._gradients.items():
            if weight.grad is not own.tensor or not are_equal(weight.grad, own.values):
                self._follow(weight)

    def _check_scaled_edits(self, excerpt: Excerpt, edited: list[torch.Tensor]) -> None:
        """Find edits of scaled gradients that would give another result after unscaling.

        Taking a mean is fine in either order. Clamping or adding noise is not.
        """
        scales = {
            own.start.entry: own.scale
            for own in self._gradients.values()
            if own.start and own.scale not in (None, 1)
        }
        scaled = [weight for weight in edited if self._gradients[weight].scale not in (None, 1)]
        if not scaled or excerpt.states:
            return
        if any(self._tape.has_left_torch(entry) for entry in scales) and _has_computed_numbers(excerpt):
            self._findings.gap(_BY_NUMBERS)
        with excerpt.as_it_began():
            assembly = Assembly(excerpt)
            factors = {position: scales.get(entry) for entry, position in assembly.input_of.items()}
            unscaled = assembly.program(
                *(
                    each / scale if (scale := factors[n]) else each.clone()
                    for n, each in enumerate(assembly.inputs)
                )
            )
        for weight in scaled:
            own, name = self._gradients[weight], f"{self._findings.name_of(weight)}.grad"
            actual, wanted = _wide(excerpt.results[name]), _wide(unscaled[name]) * (own.scale or 1.0)
            error = float((actual - wanted).norm() / wanted.norm())
            if error > thresholds.GROSS and self.knows_scale:
                self._findings.gap(_MAY_ALLOW)
            elif error > thresholds.GROSS:
                source = excerpt.roots[name].makers[-1].source
                own.add_scaling_fault(_EDITED.format(own.scale, number(error)), "an edit by hand", source)

    def _follow(self, weight: torch.Tensor) -> _Gradient:
        own = self._gradients.setdefault(weight, _Gradient())
        own.tensor = weight.grad
        own.start = None if own.tensor is None else self._tape.follow(own.tensor)
        return own


def _has_computed_numbers(excerpt: Excerpt) -> bool:
    numbers = (n for op in excerpt.ops for _, n in nest.leaves_in(op.arguments, float))
    return not all(map(_is_typed, numbers))


def _is_typed(number: float) -> bool:
    """Whether a number looks like a literal, such as 0.5, rather than a computed value."""
    return math.isclose(float(f"{number:.{thresholds.TYPED_DIGITS}g}"), number, rel_tol=1e-12)


def _is_computed(use: Use) -> bool:
    return use.entry.kind != GIVEN or use.writer is not None


def _has_values(gradient: torch.Tensor | None) -> bool:
    return gradient is not None and bool(dense(gradient).any())


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return on_cpu(tensor).double()


def _total_size(gradients: list[torch.Tensor], norm: float) -> float:
    values = (_wide(each.abs() if each.is_complex() else each) for each in gradients)
    sizes = [torch.linalg.vector_norm(each, norm) if each.numel() else each.sum() for each in values]
    return float(torch.linalg.vector_norm(torch.stack(sizes), norm))


def _roundings(like: torch.Tensor) -> Roundings:
    return Roundings(Precision.of(dtype_name(dense(like))), stores=2)
