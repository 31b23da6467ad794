"""A model file that plants faults in a torchvision classifier, in every dtype but float64.

model=file model.path=benchmarks/planted.py '+model.args={name: resnet18, faults: [...]}'
"""

import contextlib
import functools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torchvision

KINDS = ("scaled", "channel", "border", "dropped", "narrowed")
PLACES = ("forward", "backward", "parameter")
_CLASSES = 10
_IDLE = (
    torch.nn.Identity,
    torch.nn.Dropout,
    torch.nn.Flatten,
    torchvision.ops.StochasticDepth,
    torchvision.ops.Permute,
)

_shape = [4, 3, 64, 64]


@dataclass(frozen=True)
class Fault:
    module: str
    place: str
    kind: str
    size: float
    seed: int

    @property
    def phase(self) -> str:
        return "forward" if self.place == "forward" else "backward"

    def spoilt(self, values: torch.Tensor) -> torch.Tensor:
        values = values.detach()
        wide = values.float()
        if self.kind == "narrowed":  # to the format whose unit round-off is nearest the size
            mantissa, exponent = torch.frexp(wide)
            steps = 2.0 ** round(-math.log2(self.size))
            return torch.ldexp((mantissa * steps).round() / steps, exponent).to(values.dtype)
        return torch.where(self._region(wide), wide * (1 + self.size), wide).to(values.dtype)

    def _region(self, values: torch.Tensor) -> torch.Tensor:
        region = torch.full_like(values, self.kind == "scaled", dtype=torch.bool)
        if self.kind == "border":
            region[..., -1] = region[..., 0] = True
        elif self.kind == "channel":
            axis = 0 if self.place == "parameter" else 1 if values.dim() == 4 else values.dim() - 1
            alive = values.movedim(axis, 0).reshape(values.size(axis), -1).any(1).nonzero().flatten().tolist()
            # A dead channel scaled is no fault. The order is fixed, so that other data gets the same channel.
            order = random.Random(self.seed).sample(range(values.size(axis)), values.size(axis))
            region.select(axis, next((c for c in order if c in set(alive)), 0)).fill_(True)
        return region

    def thinned(self, terms: torch.Tensor, alive: torch.Tensor | bool = True) -> torch.Tensor:
        """Without its last live terms: enough to make a sum of random signs wrong by the size."""
        flat = terms.detach().flatten().clone()
        flat[(terms * alive).flatten().nonzero().flatten()[-max(1, round(self.size**2 * len(flat))) :]] = 0
        return flat.view(terms.shape)


@dataclass(frozen=True)
class FaultInPart(Fault):
    """A wrong factor in one channel, or in one token or pixel of one sample."""

    index: tuple[int | None, ...]  # None takes the whole of that dimension
    share: float  # the part's root mean square over the whole tensor's, in a healthy step

    def _region(self, values: torch.Tensor) -> torch.Tensor:
        region = torch.zeros_like(values, dtype=torch.bool)
        region[tuple(slice(None) if at is None else at for at in self.index)] = True
        return region


def _swapped(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The given values, with the tensor's gradient."""
    return values + (tensor - tensor.detach())


def plant(model: torch.nn.Module, fault: Fault) -> None:
    module: Any = model.get_submodule(fault.module)
    healthy = module.forward

    def forward(x: torch.Tensor) -> torch.Tensor:
        if x.dtype == torch.float64:
            return healthy(x)
        if fault.kind == "dropped" and fault.place == "forward":
            return healthy(_swapped(x, fault.thinned(x)))
        if fault.kind != "dropped" and fault.place == "backward" and x.requires_grad:
            x = x * 1
            x.register_hook(fault.spoilt)
        output = healthy(x)
        if fault.place == "forward":
            return _swapped(output, fault.spoilt(output))
        if fault.kind == "dropped" and output.requires_grad:
            output = output * 1
            # Behind a dead unit, a dropped gradient is no fault.
            output.register_hook(functools.partial(fault.thinned, alive=output != 0))
            output = output * 1
        return output

    module.forward = forward
    if fault.place == "parameter" and fault.kind != "dropped":
        module.weight.register_hook(lambda grad: grad if grad.dtype == torch.float64 else fault.spoilt(grad))


def plant_by_hooks(model: torch.nn.Module, fault: Fault) -> list[bool]:
    """For a layer with any arguments, in a model that will be copied. It cannot drop terms.

    The list gathers whether each strike changed a value: narrowing, for one, spares values with few digits.
    """
    strikes: list[bool] = []

    def spoilt(values: torch.Tensor) -> torch.Tensor:
        if values.dtype == torch.float64:
            return values
        wrong = fault.spoilt(torch.atleast_1d(values)).view_as(values)
        strikes.append(not torch.equal(wrong, values))
        return wrong

    def on_output(layer: torch.nn.Module, args: Any, output: Any) -> Any:
        first = output[0] if isinstance(output, tuple) else output
        wrong = first if first.dtype == torch.float64 else _swapped(first, spoilt(first.detach()))
        return (wrong, *output[1:]) if isinstance(output, tuple) else wrong

    def on_input(layer: torch.nn.Module, args: Any) -> Any:
        if not args or not args[0].requires_grad:
            return None
        first = args[0].clone()
        first.register_hook(spoilt)
        return (first.clone(), *args[1:])

    layer: Any = model.get_submodule(fault.module)
    if fault.place == "forward":
        layer.register_forward_hook(on_output)
    elif fault.place == "backward":
        layer.register_forward_pre_hook(on_input)
    else:
        layer.weight.register_hook(spoilt)
    return strikes


def sites_in(tensors: list[dict[str, Any]], model: torch.nn.Module) -> list[tuple[str, str]]:
    """Each (module, place) where a fault would change a tensor, from a healthy run's rows.

    Those are the childless layers' float tensors that are not zero. A weight must be the layer's alone.
    """
    places = {
        ("output", "0"): "forward",
        ("grad_input", "0"): "backward",
        ("param_grad", "weight"): "parameter",
    }
    layers = {name for name, module in model.named_modules() if name and not list(module.children())}
    holders = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    sites = set()
    for row in tensors:
        place, has_values = places.get((row["role"], row["name"])), row["smallest_visible_fault"] < math.inf
        if place and has_values and row["module"] in layers:
            weight = getattr(model.get_submodule(row["module"]), "weight", None)
            if place != "parameter" or holders[id(weight)] == 1:
                sites.add((row["module"], place))
    return sorted(sites)


def faults_in_parts(
    model: torch.nn.Module, step: Callable[[], None], count: int, size: float, generator: random.Random
) -> list[FaultInPart]:
    """Faults for `plant_by_hooks`, each in another layer and in a part that is not zero when `step` runs."""
    seen, faults = _tensors_of_layers(model, step), []
    for name in generator.sample(sorted(seen), min(count, len(seen))):
        place = generator.choice(sorted(seen[name]))
        values = seen[name][place]
        kind = generator.choice(("channel", "token")) if values.dim() > 2 else "channel"
        channel_axis = 1 if _has_channels_first(model, name, values) else values.dim() - 1
        whole = [axis for axis in range(values.dim()) if (axis == channel_axis) == (kind == "token")]
        squares = values.double().square().mean(whole, keepdim=True)
        at = generator.choice(squares.nonzero().tolist())
        index = tuple(None if axis in whole else each for axis, each in enumerate(at))
        share = float((squares[tuple(at)] / squares.mean()).sqrt())
        faults.append(FaultInPart(name, place, kind, size, 0, index, float(f"{share:.2g}")))
    return faults


def _tensors_of_layers(
    model: torch.nn.Module, step: Callable[[], None]
) -> dict[str, dict[str, torch.Tensor]]:
    """By childless layer that is called once and computes something: its output and its input's gradient."""
    seen: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    calls: Counter[str] = Counter()

    def note(name: str, place: str, values: Any) -> None:
        if (
            isinstance(values, torch.Tensor)
            and values.is_floating_point()
            and values.dim() > 1
            and values.any()
        ):
            seen[name][place] = values.detach().clone()

    def on_input(name: str, layer: torch.nn.Module, args: Any) -> Any:
        calls[name] += 1
        if not (args and isinstance(args[0], torch.Tensor) and args[0].requires_grad):
            return None
        first = args[0].clone()
        first.register_hook(functools.partial(note, name, "backward"))
        return (first.clone(), *args[1:])

    def on_output(name: str, layer: torch.nn.Module, args: Any, output: Any) -> None:
        note(name, "forward", output[0] if isinstance(output, tuple) else output)

    with contextlib.ExitStack() as hooks:
        for name, layer in model.named_modules():
            is_idle = isinstance(layer, _IDLE) or "parametrizations" in name
            if not (is_idle or list(layer.children())):
                hooks.enter_context(layer.register_forward_pre_hook(functools.partial(on_input, name)))
                hooks.enter_context(layer.register_forward_hook(functools.partial(on_output, name)))
        step()
    return {name: places for name, places in seen.items() if calls[name] == 1}


def _has_channels_first(model: torch.nn.Module, name: str, values: torch.Tensor) -> bool:
    """An activation does not say, so it is taken to be as the convolution beside it."""
    layer, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    if list(layer.parameters()):
        return isinstance(layer, (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.BatchNorm2d, torch.nn.GroupNorm))
    return values.dim() == 4 or any(isinstance(each, torch.nn.Conv1d) for each in parent.children())


def choose_faults(name: str, shape: list[int], count: int, size: float, seed: int) -> list[dict[str, Any]]:
    """Seeded sites, among the layers that a training step calls and that compute something."""
    model = build(name, shape)
    called: dict[str, bool] = {}  # and whether its input has a gradient, which a table of constants lacks

    def note(path: str, module: torch.nn.Module, args: Any) -> None:
        if len(args) == 1:
            called[path] = args[0].requires_grad

    for path, module in model.named_modules():
        is_layer = type(module).__module__.startswith("torch") and not list(module.children())
        if is_layer and not isinstance(module, _IDLE):
            module.register_forward_pre_hook(functools.partial(note, path))
    model.to("meta")(torch.empty(shape, device="meta", requires_grad=True))
    generator = random.Random(f"{name} {size} {seed}")
    faults = []
    for path in generator.sample(sorted(called), count):
        has_weight = getattr(model.get_submodule(path), "weight", None) is not None
        places = [place for place, has in zip(PLACES, (True, called[path], has_weight), strict=True) if has]
        place, kind = generator.choice(places), generator.choice(KINDS)
        faults.append(asdict(Fault(path, place, kind, size, generator.randrange(2**31))))
    return faults


def build(name: str, shape: list[int], faults: tuple[dict[str, Any], ...] = ()) -> torch.nn.Module:
    _shape[:] = shape
    options: dict[str, Any] = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    if name.startswith("vit"):
        options["image_size"] = shape[-1]
    model = torchvision.models.get_model(name, num_classes=_CLASSES, **options)
    for fault in faults:
        plant(model, Fault(**fault))
    return model


def inputs() -> tuple[torch.Tensor]:
    return (torch.randn(_shape),)


def loss(output: Any) -> torch.Tensor:
    heads = [head for head in (output if isinstance(output, tuple) else (output,)) if head is not None]
    labels = (torch.arange(len(heads[0])) % _CLASSES).to(heads[0].device)
    return torch.stack([torch.nn.functional.cross_entropy(head, labels) for head in heads]).sum()
