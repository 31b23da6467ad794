"""Whether a backward pass uses the random masks of its forward pass, where the reference cannot share them.

With the seed held still the loss is an ordinary function, so its gradient must predict how it changes.
"""

from __future__ import annotations

from typing import Any

import torch

from ..base import devices, nest
from ..base.tensors import holding, is_real, on_cpu
from ..protocol import thresholds
from ..protocol.formats import FORMATS
from ..protocol.measurements import MaskCheck
from ..step.step import Stepper


def check_masks(stepper: Stepper) -> MaskCheck | None:
    """Compare the gradient with finite differences, with dropout on. None if the model draws nothing."""
    placed = stepper.placed
    is_narrow = placed.unit > FORMATS["float32"].unit
    allowed = thresholds.NARROW_SLOPE if is_narrow else thresholds.WIDE_SLOPE
    with placed.dropout_on():
        for _ in range(placed.execution.warm_up_runs(placed.setup)):
            stepper.run_step(None, with_state=False)
        slope = _Slope(stepper)
        if not slope.draws or not slope.variables:
            return None
        errors = {}
        for step in thresholds.SLOPE_STEPS:
            errors[step] = slope.error_at(step)
            if abs(errors[step]) <= allowed:
                return MaskCheck(allowed, [errors[step]])
    slope = _Slope(stepper)  # without dropout, which shows the steps that suit this model
    steps = sorted(errors)
    return MaskCheck(allowed, [errors[step] for step in steps], [slope.error_at(step) for step in steps])


class _Slope:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper, placed = stepper, stepper.placed
        placed.reseed()
        device = devices.of(placed.device)
        results, self.draws = device.run_noting_draws(lambda: stepper.run_step(None, with_state=False))
        variables = {
            "param_grad": placed.parameters_in(placed.model),
            "grad_input": dict(nest.tensors_in(nest.packed(*placed.batch[:2]))),
        }
        self.variables, self._gradients, scale = {}, {}, placed.job.loss_scale or 1
        for key, gradient in results.tensors.items():
            variable = variables.get(key.role, {}).get(key.name)
            if variable is not None and is_real(variable) and is_real(gradient):
                self.variables[key], self._gradients[key] = variable, on_cpu(gradient) / scale

    def error_at(self, step: float) -> float:
        """How far off the loss's change is, for a step along the gradient. A wrong mask shows most there."""
        predicted = measured = 0.0
        for sign in (1, -1):
            values = {key: self._moved(key, sign * step) for key in self.variables}
            predicted += sign * sum(
                float((self._gradients[key].double() * v.double()).sum()) for key, v in values.items()
            )
            with holding(self.variables, values):
                loss: Any = self._stepper.run_step(None, with_state=False).loss
            measured += sign * float(on_cpu(loss))
        return measured / predicted - 1 if predicted > 0 else float("inf")

    def _moved(self, key: Any, step: float) -> torch.Tensor:
        start, gradient = on_cpu(self.variables[key]).double(), self._gradients[key].double()
        length = float(start.norm()) / (float(gradient.norm()) or 1.0)
        return (start + gradient * (step * length)).to(self._gradients[key].dtype)
