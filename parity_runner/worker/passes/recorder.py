"""The listener that writes a recording."""

from __future__ import annotations

from typing import Any

import torch

from ..algebra.decomposition import Decomposition
from ..base.frames import definition_of
from ..base.recording import Writer
from ..base.tensors import dtype_name, is_readable, offset_of, on_cpu, overwrite
from ..observe.calls import Call, function_of
from ..observe.gradients import Share, Site
from ..observe.observer import Listener
from ..observe.results import Results, chain_end
from ..protocol.keys import Key, Phase
from ..protocol.records import Failure


class Recorder(Listener):
    wants_results = True

    def __init__(self, writer: Writer, keeps_branches: bool = False) -> None:
        """`keeps_branches` turns each random mask that drops everything into one that drops nothing."""
        self._writer, self._keeps_branches = writer, keeps_branches
        self._failed_ops: dict[tuple[str | None, str], Failure] = {}  # by op and module

    def started(self, call: Call) -> None:
        parent = call.parent.id if call.parent else None
        self._writer.note(
            call=call.id, parent=parent, kind=call.kind, settings=call.settings, source=call.source
        )

    def finished(self, call: Call) -> None:
        parameters = list(call.module.parameters(recurse=call.is_leaf))
        channels, sizes = [p.size(0) for p in parameters if p.dim()], [p.numel() for p in parameters]
        self._writer.note(
            call=call.id,
            is_leaf=call.is_leaf,
            defined_at=definition_of(function_of(call.module)),
            takes_unreadable=call.takes_unreadable,
            grad_enabled=call.grad_enabled,
            argument_names=call.argument_names,
            passed_through=call.passed_through,
            fewest_channels=min(channels, default=None),
            largest_parameter=max(sizes, default=0),
            boundary_dtypes=sorted({*call.boundary_dtypes, *map(dtype_name, parameters)}),
            autocast=call.autocast,
        )
        self.note_ops(call)

    def note_ops(self, call: Call) -> None:
        self._writer.note(
            call=call.id,
            ops=sorted(call.ops),
            dtypes=None if call.is_unwatched else sorted(call.dtypes),
            narrowest=call.narrowest,
            used_autocast=call.used_autocast,
            leaves_autocast=call.leaves_autocast,
            longest_sum=call.longest_sum,
            epsilons=call.epsilons,
            hides_ops=call.hides_ops,
            hides_draws=call.hides_draws,
            changes_device=call.changes_device,
            tf32_phases=sorted(call.tf32_phases),
        )

    def value(self, key: Key, tensor: torch.Tensor, owner: Call, call: Call, seen_as: Key | None) -> None:
        details = {
            "requires_grad": tensor.requires_grad,
            "device": tensor.device.type,
            "starts_at": offset_of(tensor),
        }
        if seen_as is None:
            self._writer.add(key, tensor, **details)
        else:
            self._writer.alias(key, seen_as, **details)

    def gradient(self, site: Site, shares: dict[Key, Share], total: torch.Tensor) -> None:
        if not is_readable(total):
            return
        first, *others = site.total_keys()
        hooked_by = site.hooked_by.id if site.hooked_by else None
        origin = {"is_nested": True} if site.is_nested else {}
        for key, share in shares.items():
            if share.parts[0] is not total:
                parts = [on_cpu(part) for part in share.parts]
                self._writer.add(key, parts[0] if len(parts) == 1 else sum_in_float64(parts), **origin)
        self._writer.add(first, total, shares=list(shares), hooked_by=hooked_by)
        for key in others + [key for key, share in shares.items() if share.parts[0] is total]:
            self._writer.alias(key, first, **origin)

    def draw(self, key: Key, tensor: torch.Tensor, owner: Call) -> None:
        self._add_draw(key, tensor)

    def _add_draw(self, key: Key, tensor: torch.Tensor, **details: Any) -> None:
        mask = on_cpu(tensor) if key.op_family == "bernoulli" else None
        if mask is not None and mask.numel() and not bool(mask.any()):
            self._writer.note(drops_branch=True)
            if self._keeps_branches:
                overwrite(tensor, torch.ones_like(mask))
        self._writer.add(key, tensor, **details)

    def operand(self, key: Key, tensor: torch.Tensor, owner: Call) -> None:
        self._writer.add(key, tensor)

    def decision(self, key: Key, tensor: torch.Tensor, owner: Call, seen_as: Key | None, cuts: Any) -> None:
        self.value(key, tensor, owner, owner, seen_as)

    def picks(self, key: Key, indices: torch.Tensor, owner: Call) -> None:
        self._writer.add(key, indices)

    picks_among_integers = picks

    def decomposition(self, key: Key, op: Decomposition, owner: Call, phase: Phase) -> None:
        self._writer.add(key.decomposed, op.operand)
        op.run()
        for index, result in enumerate(op.results):
            self._writer.add(key.factor(index), result)

    def op_failed(self, failure: Failure) -> None:
        if self._failed_ops.setdefault((failure.op, failure.call.module), failure) is failure:
            self._writer.note(failed_op=failure)

    def results(self, results: Results) -> None:
        for key, tensor in results.tensors.items():
            earlier = chain_end(key)
            if earlier and self._writer.holds(earlier, tensor):
                self._writer.alias(key, earlier, owner=results.owner_of(key))
            else:
                self._writer.add(key, tensor, owner=results.owner_of(key))
        lacks_gradient = results.could_have_gradients and results.loss is None
        self._writer.note(has_results=True, unread=results.unread, lacks_gradient=lacks_gradient)


def sum_in_float64(parts: list[torch.Tensor]) -> torch.Tensor:
    total = parts[0].double()
    for part in parts[1:]:
        total = total + part.double()
    return total
