"""Weights and inputs: made once, stored, and given to each side as data."""

from __future__ import annotations

from typing import Collection, Mapping, Sequence

import numpy as np
import torch

from ..arithmetic.rounding import dtype_for, rounded
from ..base import nest
from ..base.recording import Recording, Writer
from ..base.tensors import (
    dtype_name,
    is_complex,
    is_inexact,
    is_real,
    is_strided,
    overwrite,
)
from ..models import Batch, Source
from ..protocol.errors import SetupError
from ..protocol.formats import AS_BUILT
from ..protocol.keys import ROOT, Key
from ..protocol.messages import DescribeWeights, Prepare
from ..protocol.partners import Partners
from ..protocol.records import Unmatched, WorkloadHeader
from ..protocol.schema import Job
from .batches import scaled_batch, store_batch
from .constants import calibrate_batch_norm, is_statistic, variable_constants, vary_alike
from .subclasses import refuse_sharded

# In a float64 job, float32 weights are multiplied by this to fill their low digits. Otherwise a hidden cast
# to float32 would lose nothing, and go unseen.
_LOW_DIGITS = 1 + 2.0**-30 * np.pi


def state_key(name: str) -> Key:
    return Key(ROOT, 0, "state", name)


def state_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor for name, tensor in tensors if is_strided(tensor)}


def joined(name: str, parts: list[torch.Tensor]) -> torch.Tensor:
    if len(parts) == 1:
        return parts[0]
    if len({part.shape[1:] for part in parts}) > 1 or not all(part.dim() for part in parts):
        shapes = ", ".join(str(tuple(part.shape)) for part in parts)
        raise SetupError(f"The parts of `{name}` cannot be joined along their first dimension: {shapes}.")
    return torch.cat([part.detach() for part in parts])


def gradient_of(name: str, parts: Sequence[torch.Tensor], workload: Recording) -> torch.Tensor | None:
    """A weight's gradient, in the stored weight's shape: a 1x1 convolution may stand for a Linear."""
    if all(part.grad is None for part in parts):
        return None
    gradient = joined(name, [torch.zeros_like(part) if part.grad is None else part.grad for part in parts])
    stored = workload.entries.get(state_key(name))
    has_other_rank = stored and is_real(gradient) and len(stored["shape"]) != gradient.dim()
    return gradient.reshape(stored["shape"]) if stored and has_other_rank else gradient


def shared_dtype(
    name: str,
    tensor: torch.Tensor,
    request: Prepare | DescribeWeights,
    wide_on_reference: Collection[str] = (),
) -> str:
    """The narrowest dtype in which a side holds this weight."""
    are_kept = name in request.built_dtypes, name in wide_on_reference
    of_sides = [AS_BUILT if is_kept else dtype for dtype, is_kept in zip(request.dtypes, are_kept)]
    return dtype_for(request.built_dtypes.get(name, dtype_name(tensor)), of_sides)


def prepare(source: Source, job: Job, request: Prepare, writer: Writer) -> Batch:
    """Store the state and a batch, both rounded so that either side can hold them."""
    batch, state = scaled_batch(source, 1, job.input_scale), state_of(source.model)
    partners = request.partners
    refuse_sharded(source.model, (batch.args, batch.kwargs))
    # Change only weights that the other side loads. It may have computed its own weights from the others.
    shared = set() if source.seen else set(request.shared).difference(partners.kept)
    allowed = shared if partners.varied_alike is None else shared.intersection(partners.varied_alike)
    allowed = set() if job.tolerance.is_budget else allowed  # a budget is for the user's very weights
    changeable = {own: tensor for own, tensor in state.items() if partners.name_of(own) in allowed}
    varied, notes = _vary(source, changeable, batch, job)
    names = [*varied, *partners.varied_alone]
    if names:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        notes.insert(0, f"Constants hide faults, so `{names[0]}`{others} got random values.")
    writer.note(varied=[partners.name_of(own) for own in varied], varied_alone=partners.varied_alone)
    if job.input_scale != 1 and not any(
        is_inexact(t) for _, t in nest.tensors_in((batch.args, batch.kwargs))
    ):
        notes.append("input_scale has no effect: the model has no float input.")
    candidate_dtype, reference_dtype = request.dtypes
    wide_on_reference = set(map(partners.name_of, source.kept_wide(reference_dtype)))
    kept_wide = [] if candidate_dtype == AS_BUILT else list(request.built_dtypes)
    writer.note(kept_wide=kept_wide, loss_in_float32=True)
    for name, parts in partners.shared(state).items():
        if name in partners.varied_alone:
            continue
        tensor, is_parameter = joined(name, parts), isinstance(parts[0], torch.nn.Parameter)
        dtype = shared_dtype(name, tensor, request, wide_on_reference)
        values = rounded(tensor, dtype)
        is_free = is_parameter and name in shared and not partners.derived
        if dtype == "float64" and is_free and dtype_name(tensor) == "float32":
            values = torch.where(values == values.round(), values, values * _LOW_DIGITS)
        writer.add(state_key(name), values, is_parameter=is_parameter)

    store_batch(batch, request.dtypes, writer)
    writer.note(notes=notes)
    return batch


def _vary(
    source: Source, changeable: Mapping[str, torch.Tensor], batch: Batch, job: Job
) -> tuple[list[str], list[str]]:
    """Give constant weights random values, as they hide faults. Returns their names, and notes."""
    constants = {name: changeable[name] for name in variable_constants(source, changeable)}
    parameters = {name: each for name, each in constants.items() if isinstance(each, torch.nn.Parameter)}
    vary_alike(parameters, job.seed)
    notes = []
    if source.keeps_mode and source.model.training != (job.mode == "train"):
        notes = [f"The candidate is in {job.mode} mode, and the reference is not. `mode` would set both."]
    elif job.mode == "eval":
        notes = calibrate_batch_norm(source.model, changeable.values(), batch)
    vary_alike({name: each for name, each in constants.items() if name not in parameters}, job.seed + 1)
    return list(constants), notes


def load_state(
    state: Mapping[str, list[torch.Tensor]], workload: Recording, partners: Partners, taken: Collection[str]
) -> list[Unmatched]:
    """Copy the stored state in, and list the tensors that only this side, or only the other, has.

    `taken` names those that this side has, and has got in another way.
    """
    unmatched, header = [], workload.workload_header
    for name, parts in state.items():
        values = None if name in partners.kept else workload.get(state_key(name))
        if values is None:
            is_parameter = isinstance(parts[0], torch.nn.Parameter)
            unmatched.append(Unmatched(name, here=True, is_parameter=is_parameter))
            # An unshared buffer may be the other model's form of one that the candidate keeps wide.
            may_be_wide = bool(header.kept_wide) and not is_parameter
            if not (may_be_wide or name in header.kept_wide or name in partners.wide):
                _round_in_place(parts, header.dtypes)
        else:
            load_into(name, parts, values)
    for key, entry in workload.entries.items():
        if key.role == "state" and key.name not in state and key.name not in taken:
            unmatched.append(Unmatched(key.name, here=False, is_parameter=entry["is_parameter"]))
    return unmatched


def rounded_buffers(
    model: torch.nn.Module, header: WorkloadHeader
) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """The buffers that the job's dtype rounds, before and after. Running statistics are left out."""
    found = {}
    for name, buffer in model.named_buffers() if header.dtypes else ():
        if not is_real(buffer) or is_statistic(name) or name in header.kept_wide:
            continue
        dtype = dtype_for(dtype_name(buffer), header.dtypes)
        if dtype not in (dtype_name(buffer), "float64"):  # or else there is no need to copy it
            built = buffer.detach().cpu().double().clone()
            narrow = rounded(built, dtype).double()
            if not torch.equal(built, narrow):
                found[name] = built, narrow
    return found


def _round_in_place(tensors: list[torch.Tensor], of_sides: Sequence[str]) -> None:
    """Round an unshared weight to the job's dtype, so the candidate and its float64 copy agree on it."""
    for tensor in tensors:
        if of_sides and tensor.is_floating_point():
            overwrite(tensor, rounded(tensor, dtype_for(dtype_name(tensor), of_sides)))


def load_into(name: str, parts: list[torch.Tensor], values: torch.Tensor) -> None:
    whole = joined(name, parts)
    is_as_large = values.numel() == whole.numel() * (2 if is_complex(whole) else 1)
    if not is_as_large or (values.dim() == whole.dim() and values.shape != whole.shape):
        raise SetupError(
            f"`{name}` has shape {tuple(whole.shape)} on one side and {tuple(values.shape)} on the "
            "other, so these are not the same model."
        )
    values = values if is_complex(whole) else values.view(whole.shape)
    for part, own in zip(parts, values.split([len(p) for p in parts]) if len(parts) > 1 else [values]):
        overwrite(part, own)
