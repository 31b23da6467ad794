"""The context around a loop that runs on every rank."""

import contextlib
import datetime
import tempfile
import warnings
from pathlib import Path
from types import TracebackType
from typing import Any

import torch

from ....config.validate import ConfigError
from ....views.files import write_report
from ....worker.base import compat
from ....worker.base.patching import wrapping
from ....worker.ranks.collectives import from_each_rank
from ....worker.training.optimizers import weights_of
from ...report import Report
from ..choice import Choice
from ..update_hooks import UpdateHooks
from .check import RanksCheck
from .update import WholeUpdate
from .weights import LiveWeights

_LONGEST_CHECK = datetime.timedelta(hours=12)  # for which the other ranks wait for the first
_CLIPPING = ("clip_grad_value_", "clip_grads_with_norm_")


class RanksWatch:
    """Every rank must enter it, and make the same steps. Each gets the same `reports`."""

    def __init__(
        self,
        model: torch.nn.Module,
        plain: torch.nn.Module | None,
        optimizer: Any,
        choice: Choice,
        output_dir: Path | None,
        keys: dict[str, Any],
    ) -> None:
        self._model, self._plain, self._optimizer = model, plain, optimizer
        self._choice, self._output_dir, self._keys = choice, output_dir, keys
        self.reports: list[Report] = []
        self._number, self._has_ended = 0, True
        self._check: RanksCheck | None = None
        self._update: WholeUpdate | None = None
        self._is_checking = False

    def __enter__(self) -> "RanksWatch":
        self._group: Any = torch.distributed.new_group(backend="gloo", timeout=_LONGEST_CHECK)
        self._live = self._live_weights()
        self._undo, self._of_step = (
            UpdateHooks(self._trains_model, self._before, self._after),
            contextlib.ExitStack(),
        )
        self._undo.enter_context(wrapping(torch.nn.Module, {"__call__": self._call}))
        self._undo.enter_context(wrapping(torch.autograd, {"backward": self._backward}))
        self._undo.enter_context(
            wrapping(torch.amp.GradScaler, {"step": self._scaler_step, "unscale_": self._scales})
        )
        self._undo.enter_context(wrapping(torch.nn.utils, dict.fromkeys(_CLIPPING, self._scales)))
        self._undo.enter_context(wrapping(torch.nn.utils.clip_grad, {compat.CLIPPING_STEP: self._scales}))
        return self

    def _live_weights(self) -> LiveWeights:
        """If any rank refuses the model, all do."""
        try:
            live, refusal = LiveWeights(self._model, self._plain), None
        except Exception as error:
            refusal = (
                str(error) if isinstance(error, ConfigError) else f"The model cannot be watched: {error!r}"
            )
        refusals = from_each_rank(refusal, self._group)
        if any(refusals):
            raise ConfigError(next(filter(None, refusals)))
        return live

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._undo.close()
        if error is not None:  # the other ranks may be anywhere, so there must be no collective
            self._drop()
            return
        if self._check and self._check.step.had_gradients is not None:
            self._check.close_step()
            self._publish()
        self._drop()
        torch.distributed.destroy_process_group(self._group)
        missed = sorted(self._choice.steps - {report.steps["step"].iloc[0] for report in self.reports})
        if missed or not self.reports:
            unchecked = f"step {', '.join(map(str, missed))}" if missed else "any"
            warnings.warn(f"watch saw {self._number:,} steps, and did not check {unchecked}.", stacklevel=2)

    def _call(self, original: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._is_checking or (self._check and self._check.step.is_busy):
            return original(module, *args, **kwargs)
        is_model = (
            module is self._model
            or compat.compiled_module_in(module) is self._model
            or module is self._live.root
        )
        if not (is_model and torch.is_grad_enabled()):
            return original(module, *args, **kwargs)
        if self._has_ended:
            self._begin()
        return (
            self._check.step.call(module, args, kwargs) if self._check else original(module, *args, **kwargs)
        )

    def _begin(self) -> None:
        self._number, self._has_ended = self._number + 1, False
        if self._choice.includes(self._number):
            scratch = Path(self._of_step.enter_context(tempfile.TemporaryDirectory(prefix="parity-")))
            self._check = RanksCheck(self._live, self._keys, self._group, self._number, scratch)

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if self._check is None or self._is_checking or self._check.step.is_busy:
            original(*args, **kwargs)
        else:
            self._check.step.backward(lambda: original(*args, **kwargs))

    def _scales(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._check and not self._is_checking:
            self._check.step.settle()
        return original(*args, **kwargs)

    def _trains_model(self, optimizer: Any) -> bool:
        if self._optimizer is not None:
            return not self._is_checking and optimizer.param_groups is self._optimizer.param_groups
        own = set(map(id, self._live.weights.values()))
        return not self._is_checking and not own.isdisjoint(map(id, weights_of(optimizer)))

    def _scaler_step(self, original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A step that the scaler skips ends unchecked."""
        result = original(scaler, optimizer, *args, **kwargs)
        if self._trains_model(optimizer):
            self._drop()
        return result

    def _before(self, optimizer: Any, closure_calls: int) -> None:
        if self._choice.is_searching and not self._choice.would_show_something(optimizer):
            self._drop()
        if self._check and not self._update:
            self._check.close_step()
            self._update = WholeUpdate(optimizer, self._live)
            self._update.before()

    def _after(self, optimizer: Any) -> None:
        if self._update:
            self._update.after()
            self._publish()
        self._drop()

    def _publish(self) -> None:
        assert self._check
        folder = self._output_dir and self._output_dir / f"step_{self._number}"
        self._is_checking, self._choice.is_searching = True, False
        try:
            tables = self._check.tables(self._update, folder)
        finally:
            self._is_checking = False
        self.reports.append(Report(tables, folder))
        if folder and self._group.rank() == 0:
            try:
                write_report(tables, folder)
            except OSError as error:  # raising on one rank would leave the others waiting
                warnings.warn(f"watch could not write {folder}: {error.strerror}.", stacklevel=1)

    def _drop(self) -> None:
        if self._check:
            self._check.step.close()
        self._of_step.close()
        self._check, self._update, self._has_ended = None, None, True
