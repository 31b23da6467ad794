"""Under DDP each rank checks for itself. This holds its gradients against those that other ranks have posted.

It goes through the job's store, and makes no collective: a loop may be watched on some ranks only.
"""

import contextlib
import datetime
import itertools
import json
from collections.abc import Iterable
from typing import Any

import torch

from ...judge.evidence import Finding
from ...worker.base import compat
from .choice import Choice
from .findings import StepFindings

_SAME_SIZE = 1e-3  # DDP gives every rank the same bits. A gradient of other samples is far from that.
_PATIENCE = datetime.timedelta(seconds=30)  # for a rank that watches the same steps
_watches = itertools.count()


class OtherRanks:
    def __init__(self, model: torch.nn.Module, choice: Choice) -> None:
        self._ddp: Any = compat.compiled_module_in(model)
        # A hook may keep the ranks apart on purpose, as local SGD's does.
        self._is_wanted = isinstance(self._ddp, torch.nn.parallel.DistributedDataParallel)
        self._is_wanted = self._is_wanted and not compat.communication_hooks_of(self._ddp)
        if self._is_wanted:
            self._prefix = f"parity_runner/{next(_watches)}/{sorted(choice.steps)}"
            compat.default_store().set(f"{self._prefix}/{torch.distributed.get_rank()}", "watches")

    def compare(self, step: int, updated: Iterable[torch.Tensor], findings: StepFindings) -> None:
        if not self._is_wanted:
            return
        ignored, updated = self._ddp.parameters_to_ignore, set(updated)
        weights = {n: w for n, w in self._ddp.module.named_parameters() if w in updated and n not in ignored}
        own = {name: float(w.grad.double().norm()) for name, w in weights.items() if w.grad is not None}
        for rank, theirs in self._exchanged(step, own).items():
            for name in [n for n in own if abs(theirs.get(n, own[n]) - own[n]) > _SAME_SIZE * own[n]][:1]:
                detail = f"The ranks' copies differ: rank {rank} has another, so DDP has not summed them."
                finding = Finding("mismatch", "copies_differ", detail)
                findings.fault(weights[name], "clipped_grad", "", finding, "DistributedDataParallel", None)
                return

    def _exchanged(self, step: int, own: dict[str, float]) -> dict[int, dict[str, float]]:
        store, found = compat.default_store(), {}
        store.set(f"{self._prefix}/{torch.distributed.get_rank()}/{step}", json.dumps(own))
        for rank in torch.distributed.get_process_group_ranks(self._ddp.process_group):
            if store.check([f"{self._prefix}/{rank}"]):
                with contextlib.suppress(RuntimeError):
                    store.wait([f"{self._prefix}/{rank}/{step}"], _PATIENCE)
                    found[rank] = json.loads(store.get(f"{self._prefix}/{rank}/{step}"))
        return found
