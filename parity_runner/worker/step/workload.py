"""Weights and inputs: made once, stored, and given to each side as data."""

from __future__ import annotations

from typing import Any, Collection, Iterable, Mapping, Sequence

import numpy as np
import torch

from ..base import compat, nest
from ..base.recording import Recording, Writer
from ..base.tensors import (
    dense,
    digest,
    dtype_name,
    is_complex,
    is_real,
    is_strided,
    laid_out,
    overwrite,
    random_like,
)
from ..models import Source
from ..protocol.errors import SetupError
from ..protocol.formats import FORMATS, narrowest, nominal
from ..protocol.keys import ROOT, Key
from ..protocol.messages import BuiltWeights, Prepare
from ..protocol.records import Partners, Unmatched
from .placement import set_mode
from .subclasses import refuse_sharded

# Fills the digits of float32 weights that float64 adds, or a cast to float32 would lose nothing.
_LOW_DIGITS = 1 + 2.0**-30 * np.pi
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_SAMPLED = 128  # values of a weight, roughly
_SMALL_BIAS = 1 / 16  # large enough to miss in bfloat16, and too small to switch a unit off


def state_key(name: str) -> Key:
    return Key(ROOT, 0, "state", name)


def state_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor for name, tensor in tensors if is_strided(tensor)}


def grouped(tensors: Mapping[str, torch.Tensor], partners: Partners) -> dict[str, list[torch.Tensor]]:
    """By the candidate's names. Each has one tensor, unless the candidate has fused several."""
    names = {partners.names.get(own, own): own for own in tensors}
    return {name: [tensors[part] for part in partners.joined.get(name, [own])] for name, own in names.items()}


def joined(name: str, parts: list[torch.Tensor]) -> torch.Tensor:
    if len(parts) == 1:
        return parts[0]
    if len({part.shape[1:] for part in parts}) > 1 or not all(part.dim() for part in parts):
        shapes = ", ".join(str(tuple(part.shape)) for part in parts)
        raise SetupError(f"The parts of `{name}` cannot be joined along their first dimension: {shapes}.")
    return torch.cat([part.detach() for part in parts])


def gradient_of(name: str, parts: list[torch.Tensor], workload: Recording) -> torch.Tensor | None:
    """In the stored weight's shape: a pointwise convolution may have taken that of a Linear."""
    if all(part.grad is None for part in parts):
        return None
    gradient = joined(name, [torch.zeros_like(part) if part.grad is None else part.grad for part in parts])
    stored = workload.entries.get(state_key(name))
    has_other_rank = stored and is_real(gradient) and len(stored["shape"]) != gradient.dim()
    return gradient.reshape(stored["shape"]) if stored and has_other_rank else gradient


def sample_weights(model: torch.nn.Module, dtype: str) -> BuiltWeights:
    found, saved = BuiltWeights(), set(model.state_dict())
    for name, tensor in state_of(model).items():
        if isinstance(tensor, torch.nn.Parameter):
            values = dense(tensor).reshape(-1)[:: tensor.numel() // _SAMPLED | 1]
            found.parameters[name] = _rounded(values, dtype).double().tolist()
        elif name.rpartition(".")[2] not in _STATISTICS:
            found.buffers[name] = f"{tuple(tensor.shape)} {digest(_rounded(tensor, dtype))}"
            found.saved += [name] if name in saved else []
    return found


def prepare(
    source: Source, partners: Partners, job: dict[str, Any], request: Prepare, writer: Writer
) -> None:
    """Store the state and a batch, both rounded so that either side can hold them."""
    batch, state = source.make_batch(), state_of(source.model)
    refuse_sharded(source.model, (batch.args, batch.kwargs))
    # What we change must reach the other side. It cannot reach weights that were computed from these.
    shared = set() if partners.derived else set(request.shared)
    changeable = {own: tensor for own, tensor in state.items() if partners.names.get(own, own) in shared}
    parameters = {own: p for own, p in changeable.items() if isinstance(p, torch.nn.Parameter)}
    notes = _vary_uniform_weights(parameters, job["seed"])
    if job["mode"] == "eval":
        notes += _calibrate_batch_norm(source.model, changeable.values(), batch.args, batch.kwargs)
    for name, parts in grouped(state, partners).items():
        if name in partners.kept:
            continue
        tensor, is_parameter = joined(name, parts), isinstance(parts[0], torch.nn.Parameter)
        dtype = _dtype_for(request.built_dtypes.get(name, dtype_name(tensor)), request.dtypes)
        values = _rounded(tensor, dtype)
        if dtype == "float64" and is_parameter and name in shared and dtype_name(tensor) == "float32":
            values = torch.where(values == values.round(), values, values * _LOW_DIGITS)
        writer.add(state_key(name), values, is_parameter=is_parameter)

    contents = (batch.args, batch.kwargs, batch.targets)
    for name, tensor in nest.tensors_in(contents):
        stride = tensor.stride() if is_strided(tensor) else None
        values = _rounded(tensor, _dtype_for(dtype_name(tensor), request.dtypes))
        writer.add(Key(ROOT, 0, "batch", name), values, layout=stride, given_as=dtype_name(tensor))
    given = nest.tensors_in(nest.packed(batch.args, batch.kwargs))
    writer.note(input_gradients=[name for name, tensor in given if tensor.requires_grad])
    writer.note(batch=_outline(contents), batch_size=batch.size, notes=notes, dtypes=request.dtypes)


def _dtype_for(built: str, of_sides: Sequence[str]) -> str:
    return narrowest(*(nominal(dtype, [built]) for dtype in of_sides))


def _rounded(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    values = tensor.detach().cpu().to(torch.float64 if dtype == "float64" else torch.float32)
    if dtype in ("float32", "float64") or not values.numel() or not is_strided(values):
        return values
    largest = FORMATS[dtype].largest
    if not -largest <= float(values.min()) <= float(values.max()) <= largest:
        # A mask of float32's lowest value should stay finite, as one made in this dtype would.
        values = torch.where(values.abs() < np.inf, values.clamp(-largest, largest), values)
    if dtype == "float16" or compat.RELEASE >= (1, 10):
        return values.to(getattr(torch, dtype))
    bits = values.contiguous().view(-1).numpy().view(np.uint32)  # this release cannot round to bfloat16
    nearest = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) & np.uint32(0xFFFF0000)
    return torch.from_numpy(nearest.view(np.float32)).view(values.shape)


def _vary_uniform_weights(parameters: Mapping[str, torch.Tensor], seed: int) -> list[str]:
    """Behind zeros every gradient is zero. Ones, or a bias of zeros, hide a kernel that ignores them."""
    generator = np.random.RandomState(seed % 2**32)
    varied = []
    for name, parameter in parameters.items():
        value = _only_value(parameter)
        blocks = value == 0 and "bias" not in name.rsplit(".", 1)[-1]
        if value is None or not (blocks or (parameter.requires_grad and parameter.numel() > 1)):
            continue
        noise = random_like(parameter, generator)
        if blocks:
            values = noise / parameter[0].numel() ** 0.5 if parameter.dim() > 1 else 0.5 + noise / 4
        else:
            values = value * (1 + noise / 4) if value else noise * _SMALL_BIAS
        overwrite(parameter, values)
        varied.append(name)
    if not varied:
        return []
    others = f" and {len(varied) - 1} more" if len(varied) > 1 else ""
    return [f"Weights that are all equal hide faults, so `{varied[0]}`{others} got random values."]


def _only_value(tensor: torch.Tensor) -> float | None:
    if not (tensor.is_floating_point() and tensor.numel() and is_strided(tensor)):
        return None
    values = tensor.detach().reshape(-1)
    is_uniform = float(values[0]) == float(values[-1]) and not bool((values != values[0]).any())
    return float(values[0]) if is_uniform else None


def _calibrate_batch_norm(
    model: torch.nn.Module, changeable: Iterable[torch.Tensor], args: Any, kwargs: dict[str, Any]
) -> list[str]:
    """With its initial statistics BatchNorm does nothing, and a deep net's values vanish or explode."""
    layers: list[Any] = [m for m in model.modules() if isinstance(m, torch.nn.modules.batchnorm._BatchNorm)]
    allowed = set(map(id, changeable))
    layers = [m for m in layers if {id(m.running_mean), id(m.running_var)} <= allowed]
    if not layers or any(
        bool((m.running_var != 1).any()) or bool((m.running_mean != 0).any()) for m in layers
    ):
        return []
    momenta = [layer.momentum for layer in layers]
    set_mode(model, training=False)
    for layer in layers:
        layer.training, layer.momentum = True, 1.0
    own = layers[0].running_var
    args, kwargs = nest.mapped(
        (args, kwargs),
        lambda name, t: t.to(own.device, own.dtype if t.is_floating_point() else t.dtype).clone(),
    )
    try:
        with torch.no_grad():
            model(*args, **kwargs)
    except Exception:  # the comparison itself will meet and report it, if it is more than too small a batch
        return ["BatchNorm's statistics could not all be calibrated on this batch."]
    finally:
        for layer, momentum in zip(layers, momenta):
            layer.training, layer.momentum = False, momentum
    return ["BatchNorm's statistics were at their initial values, and were calibrated on the batch."]


def _outline(value: Any) -> Any:
    """The batch's nesting as JSON, or None if it holds objects that only the model's code can make."""
    if isinstance(value, torch.Tensor):
        return {"tensor": True} if is_strided(value) and not is_complex(value) else None
    if value is None or type(value) in (bool, int, float, str):
        return {"value": value}
    if type(value) in (tuple, list) or (type(value) is dict and all(isinstance(k, str) for k in value)):
        items = [_outline(item) for item in (value.values() if isinstance(value, dict) else value)]
        labels = list(value) if isinstance(value, dict) else None
        return None if None in items else {"kind": type(value).__name__, "items": items, "labels": labels}
    return None


def _skeleton(outline: dict[str, Any]) -> Any:
    if "items" not in outline:
        return torch.zeros(0) if "tensor" in outline else outline["value"]
    items = [_skeleton(item) for item in outline["items"]]
    if outline["kind"] == "dict":
        return dict(zip(outline["labels"], items))
    return tuple(items) if outline["kind"] == "tuple" else items


def load_batch(workload: Recording, source: Source, as_given: bool) -> Any:
    """(args, kwargs, targets), on the CPU. Its floats are in float64, unless they are wanted `as_given`."""

    def stored(name: str, own: torch.Tensor) -> torch.Tensor:
        key = Key(ROOT, 0, "batch", name)
        values = workload[key]
        if not is_strided(own):
            return values.to_sparse()
        dtype = (
            own.dtype if is_complex(own) else torch.float64 if values.is_floating_point() else values.dtype
        )
        if as_given:
            dtype = getattr(torch, workload.entries[key].get("given_as", dtype_name(values)))
        return laid_out(values, workload.entries[key]["layout"], dtype, torch.device("cpu"))

    if workload.workload_header.batch is not None:
        return nest.mapped(_skeleton(workload.workload_header.batch), stored)
    own = source.make_batch()
    return nest.mapped((own.args, own.kwargs, own.targets), stored)


def load_state(
    state: Mapping[str, list[torch.Tensor]], workload: Recording, kept: Collection[str]
) -> list[Unmatched]:
    """Copy the stored state in, and list the tensors that only this side, or only the other, has.

    `kept` names those that this side has, but does not take.
    """
    unmatched = []
    for name, parts in state.items():
        values = workload.get(state_key(name))
        if values is None:
            unmatched.append(
                Unmatched(name, here=True, is_parameter=isinstance(parts[0], torch.nn.Parameter))
            )
            _round_in_place(parts, workload.workload_header.dtypes)
        else:
            _load(name, parts, values)
    for key, entry in workload.entries.items():
        if key.role == "state" and key.name not in state and key.name not in kept:
            unmatched.append(Unmatched(key.name, here=False, is_parameter=entry["is_parameter"]))
    return unmatched


def _round_in_place(tensors: list[torch.Tensor], of_sides: Sequence[str]) -> None:
    """A weight with no partner must still be the same in the candidate and in its own float64."""
    for tensor in tensors:
        if of_sides and tensor.is_floating_point():
            overwrite(tensor, _rounded(tensor, _dtype_for(dtype_name(tensor), of_sides)))


def _load(name: str, parts: list[torch.Tensor], values: torch.Tensor) -> None:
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
