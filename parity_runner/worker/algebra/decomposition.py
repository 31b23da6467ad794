"""One call of a decomposition, such as `eigh`, which the reference runs to the candidate's choice."""

from __future__ import annotations

import functools
from typing import Any, Callable, Optional, Sequence

import numpy as np
import torch

from ..base import compat
from ..base.tensors import dense, dtype_name, is_complex, is_inexact, is_strided, laid_out, on_cpu, overwrite
from ..protocol import thresholds
from ..protocol.formats import FORMATS
from . import definitions
from .inner_rounding import with_inner_rounding

Theirs = Sequence[Optional[torch.Tensor]]  # another side's results as stored, with None for any not made

# `eigvals` has a kernel of its own, which torch uses only if ops are not watched.
_ALIASES = {"_linalg_eigvals": "linalg_eig"}
DECOMPOSITIONS = (*definitions.DEFINITIONS, *_ALIASES)


def round_off_of(matrix: torch.Tensor, dtype: str) -> float:
    """The share of a matrix's size by which a stable decomposition in that dtype may miss it."""
    return thresholds.DECOMPOSITION * max(matrix.shape[-2:], default=1) ** 0.25 * FORMATS[dtype].unit


def distance(theirs: torch.Tensor, ours: torch.Tensor) -> float:
    """The relative distance between a stored tensor and one of ours. NaN if either is not finite."""
    first, second = (on_cpu(side).double().numpy().ravel() for side in (theirs, ours))
    with np.errstate(all="ignore"):
        apart = np.linalg.norm(first - second)
        return float(apart and apart / np.maximum(np.linalg.norm(first), np.linalg.norm(second)))


class Decomposition:
    """Call `run` once, and then change the results at will."""

    def __init__(
        self,
        family: str,
        operand: torch.Tensor,
        options: dict[str, Any],
        compute: Callable[[torch.Tensor], Any],
        rounded: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        """`family` and `options` are named as in ATen. `rounded` imitates the kernel's rounding."""
        self.family, self.operand, self.options = _ALIASES.get(family, family), operand, options
        self._compute, self._rounded = compute, rounded or (lambda matrices: matrices)
        self.returned: Any = None
        self._miss: Any = None

    @classmethod
    def of_op(
        cls,
        proceed: Callable[..., Any],
        op: Any,
        args: Sequence[Any],
        kwargs: Any,
        is_reference: bool = False,
    ) -> Decomposition:
        return cls(
            compat.op_family(op),
            args[0],
            compat.op_arguments(op, args, kwargs),
            lambda operand: proceed(op, [operand, *args[1:]], kwargs),
            functools.partial(with_inner_rounding, proceed, compat.op_family(op)) if is_reference else None,
        )

    @property
    def has_values(self) -> bool:
        """Not if the matrix is empty, or a compiler's stand-in."""
        return is_inexact(self.operand) and is_strided(self.operand) and self.operand.numel() > 0

    @property
    def results(self) -> list[torch.Tensor]:
        return compat.op_results(self.returned)

    def run(self, stored: torch.Tensor | None = None) -> None:
        """Run the op on its own operand, or else on a `stored` one."""
        own = self.operand
        if stored is not None and distance(stored, own):
            self.operand = laid_out(stored, None, own.dtype, own.device)
        self.returned = self._compute(self._rounded(self.operand))

    def pairs_with(self, theirs: Theirs) -> list[tuple[int, torch.Tensor, torch.Tensor]]:
        """The results that both sides made: the position, theirs and ours."""
        return [
            (index, other, own)
            for index, (other, own) in enumerate(zip(theirs, self.results))
            if other is not None and own.numel() and other.shape == dense(own).shape
        ]

    def move_to_nearest(self, theirs: Theirs) -> bool:
        """Change the results to the right ones nearest theirs. Returns whether their choice was right."""
        pairs = self.pairs_with(theirs)
        if all(torch.equal(other.double(), on_cpu(own).double()) for _, other, own in pairs):
            return True
        matrix, own, others = _array(self.operand, self.operand), self._arrays(), self._arrays_of(theirs)
        is_finite = all(np.isfinite(each).all() for each in (matrix, *own) if each is not None)
        is_misshapen = any(
            other is not None and other.numel() and result.numel() and array is None
            for other, result, array in zip(theirs, self.results, others)
        )
        if is_misshapen or not is_finite:
            return False
        limit = round_off_of(self.operand, dtype_name(pairs[0][1]))
        nearest, self._miss = definitions.nearest_right(self.family, matrix, self.options, own, others, limit)
        self._set(nearest)
        for result in (each for each in self.results if is_inexact(each) and each.numel()):
            matrices = result.unsqueeze(-2) if result.dim() < self.operand.dim() else result
            rounded = self._rounded(matrices)
            if rounded is not matrices:
                overwrite(matrices, dense(rounded))
        return self._miss is None

    def missed_matrix(self, stored: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The matrix that their results stand for, and ours, if `move_to_nearest` found them too far apart.

        Where values repeat, vectors move by any amount with round-off, and only this shows a wrong one.
        """
        if self._miss is None:
            return None
        miss = self._miss if is_complex(self.operand) else np.abs(self._miss) * np.sign(self._miss.real)
        theirs = stored.double() - _stored_form(miss, self.operand)
        return theirs.to(stored.dtype), self._rounded(self.operand)

    def match(self, theirs: Theirs) -> None:
        """Take only their order and phases."""
        self._set(definitions.matched(self.family, self._arrays(), self._arrays_of(theirs)))

    def take_signs(self, picks: torch.Tensor) -> None:
        self._set(definitions.with_signs(self.family, self._arrays(), picks.numpy()))

    def choose_otherwise(self, which: int) -> None:
        self._set(definitions.another_choice(self.family, self._arrays(), which))

    def _arrays(self) -> list[Any]:
        return self._arrays_of([dense(result) for result in self.results])

    def _arrays_of(self, stored: Theirs) -> list[Any]:
        found = {index: _array(other, own) for index, other, own in self.pairs_with(stored)}
        return [found.get(index) for index in range(max(len(self.results), 2))]

    def _set(self, arrays: definitions.Results) -> None:
        for result, array in zip(self.results, arrays):
            if array is not None:
                overwrite(result, _stored_form(array, result))


def _stored_form(array: Any, like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.stack([array.real, array.imag], -1) if is_complex(like) else np.array(array))


def _array(values: torch.Tensor, like: torch.Tensor) -> Any:
    array = on_cpu(values).double().numpy()
    return array[..., 0] + 1j * array[..., 1] if is_complex(like) else array.copy()
