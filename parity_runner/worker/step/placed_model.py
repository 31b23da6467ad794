"""A model made ready under one set-up, and put back as it was before each pass."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping

import torch

from ..arithmetic.rounding import dtype_for
from ..base import compat, devices, nest
from ..base.paging import Pager
from ..base.recording import Recording
from ..base.tensors import (
    dtype_name,
    is_complex,
    is_quantized,
    is_real,
    is_strided,
    is_wrapper,
    laid_out,
    on_cpu,
)
from ..models import Source
from ..models.seeding import seed_everything, seed_of_step
from ..protocol import thresholds
from ..protocol.batch_layout import BatchLayout
from ..protocol.errors import SetupError
from ..protocol.executions import EXECUTIONS
from ..protocol.formats import AS_BUILT, FORMATS, nominal
from ..protocol.keys import LOSS, module_of
from ..protocol.partners import Partners
from ..protocol.records import Loaded, Unmatched
from ..protocol.schema import Job, Setup
from . import placement, subclasses, workload
from .batches import load_batch
from .constants import is_statistic, vary_alone
from .layouts import InputLayouts
from .loss import Loss
from .output_views import OutputViews
from .paged_weights import page_weights
from .program import Programs
from .randomness import Rate, switch_dropout_off
from .snapshot import Snapshot


class PlacedModel:
    def __init__(self, source: Source, setup: Setup, job: Job, device: torch.device) -> None:
        self.source, self.model, self.setup, self.job, self.device = source, source.model, setup, job, device
        self.execution, self.micro_batches = EXECUTIONS[setup.execution], setup.micro_batches
        self._cast_to = None if setup.dtype == AS_BUILT else getattr(torch, setup.dtype)
        subclasses.refuse_sharded(self.model)
        if self._cast_to:
            subclasses.convert_wrapped(self.model, self._cast_to)
        if any(type(p).__name__ == "UninitializedParameter" for p in self.model.parameters()):
            raise SetupError("The model has lazy layers with no weights yet. Run it once on a batch first.")
        built = {name: dtype_name(t) for name, t in workload.state_of(self.model).items()}
        self.built_dtypes = source.kept_wide(setup.dtype) if self._cast_to else built  # as in `Description`
        self.dtype = nominal(setup.dtype, self.built_dtypes.values())
        self.take_names(Partners())
        self.draws = "replayed"
        self.own_input_gradients: list[str] = []  # the inputs that the user gave with requires_grad
        self.batch: Any = None
        self.first_batch: Any = None  # step 1's batch, if programs keep their first shapes
        self.batch_layout: BatchLayout | None = None
        self.output_views: OutputViews | None = None
        self.inputs_on_cpu: set[str] = set()
        self.unwatched: set[str] = set()  # as in `RecordingHeader`
        self.notes: list[str] = []  # on what was changed to make the model run
        self.ops_in_float32: set[str] = set()  # ops that a reference ran in float32, lacking float64
        self.quantized: dict[str, float] = {}  # as in `RecordingHeader`
        self.dropout_rates: list[Rate] = []  # the dropout rates that we set to zero
        self.has_fused_dropout = False  # we switched dropout off inside an attention or RNN kernel
        self.unrounded_buffers: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # as built, and as rounded
        self.pager = Pager()
        self._snapshots: dict[int, Snapshot] = {}
        self._left_by_step: list[Snapshot] = []
        self._parameter_names: dict[int, str] = {}
        self._repacked: set[int] = set()  # the ids of the parameters that an outside backend may have changed
        self._set_by_mode: dict[str, torch.Tensor] = {}  # the parameters that train() or eval() changed
        self._retired: list[torch.Tensor] = []

    @property
    def unit(self) -> float:
        """The unit round-off of the narrowest dtype that it was asked to compute in."""
        return FORMATS[self.setup.autocast or self.dtype].unit

    @property
    def gentle_jitter(self) -> float:
        """A jitter far above this side's own round-off, yet small enough for its effect to be linear."""
        is_wide = self.dtype == "float64" and not self.ops_in_float32
        return thresholds.GENTLE_JITTER if is_wide else thresholds.GENTLE_IN_FLOAT32

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def note_fused_dropout(self, function: str) -> None:
        self.has_fused_dropout = True
        self.note(f"Dropout was switched off in {function}: its draws cannot be shared.")

    def take_names(self, partners: Partners) -> None:
        """Switch to the candidate's names for all modules and weights."""
        self.partners, job = partners, self.job
        self.has_own_loss = self.source.loss is not None and not partners.drops_loss
        self.loss = Loss(
            self.source.loss if self.has_own_loss else None, job.seed, job.loss_scale, job.gradient_layout
        )
        self.modules = {self.partners.name_of(name): module for name, module in self.model.named_modules()}
        self.modules[LOSS] = self.loss
        self.names = {id(module): name for name, module in self.modules.items()}
        self.programs = Programs(self.modules, self.setup, self.device)
        self.programs_with_constants = Programs(self.modules, self.setup, self.device, with_constants=True)
        self._programs_with_dropout = Programs(self.modules, self.setup, self.device)

    def shared_state(self) -> dict[str, list[torch.Tensor]]:
        """The parameters and buffers that hold the same values on both sides, by the candidate's names."""
        return self.partners.shared(workload.state_of(self.model))

    def compared_buffers(self) -> dict[str, torch.Tensor]:
        buffers = self.partners.grouped(dict(self.model.named_buffers()))
        return {
            n: workload.joined(n, parts) for n, parts in buffers.items() if n not in self.partners.uncompared
        }

    def gradients(self) -> dict[str, torch.Tensor | None]:
        """The parameters' gradients that can be compared, last parameter first, as backward gives them."""
        groups = self.partners.grouped(dict(self.model.named_parameters()))
        compared = self.partners.compared_among(groups)
        return {
            name: workload.gradient_of(name, parts, self._workload)
            for name, parts in reversed(list(groups.items()))
            if name in compared
        }

    def shared_dtype(self, weight: str) -> str:
        """The narrowest float dtype in which a side holds it."""
        dtype = self._workload.entries.get(workload.state_key(weight), {}).get("dtype")
        return dtype if dtype in FORMATS else dtype_for("float32", self._workload.workload_header.dtypes)

    def parameters_in(self, module: torch.nn.Module) -> dict[str, torch.Tensor]:
        return {
            self._parameter_names[id(p)]: p for p in module.parameters() if id(p) in self._parameter_names
        }

    def load(self, folder: str, may_page: bool) -> Loaded:
        stored = Recording(folder)
        header = stored.workload_header
        draws = self.draws = header.draws
        switched_off = [] if draws == "replayed" else switch_dropout_off(self.model, draws == "unfused")
        unmatched = self._load_state(stored, may_page)
        untied = placement.move_keeping_ties(self.model, self.device)
        if untied:
            self.note(
                f"Module.to() unties shared weights on {self.device.type}, so `{untied[0]}` was tied again. "
                "Your own code must do the same."
            )
        if placement.leave_gpus_out(self.model, self.device):
            self.note(f"DataParallel ran its module on the whole batch, on {self.device.type}.")
        is_in_mode = self.model.training == (self.job.mode == "train")  # a frozen BatchNorm then stays so
        is_in_mode |= self.source.keeps_mode
        with self.pager.active():  # eval() may cache something that it computes from a weight
            refuses_train = not is_in_mode and not placement.set_mode(self.model, not self.model.training)
        if refuses_train:
            self.note("The model refuses train() and eval(), so only its modules' `training` flags were set.")
        self.dropout_rates = [rate for rate in switched_off if rate[0].training]
        if header.trains_rnns and placement.let_rnns_run_backward(self.model):
            self.note("RNNs ran in training mode without dropout: cuDNN has no backward pass in eval mode.")
        self.begin_step(stored)
        if not is_in_mode:  # eval() may change a weight, as when it merges an adapter in
            self._set_by_mode = {name: on_cpu(p).clone() for name, p in self.changed_parameters().items()}
        parameters = {id(p): self.partners.name_of(name) for name, p in self.model.named_parameters()}
        watched = self.partners.compared_among(parameters.values()).difference(self.partners.joined)
        self._parameter_names = {key: name for key, name in parameters.items() if name in watched}
        dropouts_off = len(self.dropout_rates)
        return Loaded(
            unmatched,
            dropouts_off,
            header.batch_size,
            header.notes,
            header.trains_rnns,
            refuses_train,
            header.varied,
        )

    def begin_step(self, stored: Recording) -> None:
        """Each pass from here on has this workload's batch, and starts from the model as it is now."""
        header = stored.workload_header
        self._workload, self.own_input_gradients = stored, header.input_gradients
        self._set_by_mode, self.loss.in_float32 = {}, header.loss_in_float32
        self.seed, self.is_first_pass = seed_of_step(self.job.seed, header.step), True
        if self.execution.keeps_shapes and self.first_batch is None:
            self.first_batch = self.batch
        self.batch = load_batch(stored, self.source, as_given=self._cast_to is None)
        self._snapshots = {id(module): Snapshot(module) for module in self.model.modules()}

    def keep_for_next_step(self) -> None:
        self._left_by_step = [Snapshot(module) for module in self.model.modules()]

    def resume(self) -> None:
        """Restore the modules' state that `keep_for_next_step` saved. Parameters are not part of it."""
        for snapshot in self._left_by_step:
            snapshot.restore()

    def restore_parameters(self) -> None:
        for name, parameter in self.changed_parameters().items():
            initial = self.initial_parameter(name)
            assert initial is not None
            workload.load_into(name, [parameter], initial)

    def _load_state(self, stored: Recording, may_page: bool) -> list[Unmatched]:
        cast = [p for name, p in self.model.named_parameters() if name not in self.built_dtypes]
        weights = sorted(set(map(dtype_name, cast)) & set(FORMATS))
        if self._cast_to and len(weights) > 1:
            self.note(
                f"The model has weights in {' and '.join(weights)}, and all were cast to {self.dtype}. "
                "dtype=as_built keeps them as they are."
            )
        wrapped = {self.partners.name_of(n): t for n, t in subclasses.wrapped_weights(self.model).items()}
        may_differ = self.job.tolerance.is_budget or self.job.share_weights is False
        for name, tensor in wrapped.items():
            values, module = stored.get(workload.state_key(name)), module_of(name)
            distance = 0.0 if values is None else subclasses.distance_from(name, tensor, values, may_differ)
            if is_quantized(tensor):
                self.quantized[module] = max(distance, self.quantized.get(module, 0.0))
            if values is None or distance <= self.unit:
                continue
            factor = subclasses.factor_on(name, tensor, values, distance)
            if factor:
                self.note(f"`{name}` is about {factor:.3g} times the reference's, so its scale may be wrong.")
        own = workload.state_of(self.model)
        state = self.partners.grouped(own)
        for name in {*stored.workload_header.varied_alone, *self.partners.varied_alone} & set(state):
            vary_alone(state[name][0], self.job.seed)
        paged = page_weights(self.pager, self.shared_state(), stored) if may_page else []
        state = {name: parts for name, parts in state.items() if name not in paged}
        if self.setup.dtype == "float64":
            self.unrounded_buffers = workload.rounded_buffers(self.model, stored.workload_header)
        for name, tensor in own.items():
            if not self.pager.is_paged(tensor):
                tensor.data = self._converted(tensor.data, self.built_dtypes.get(name))
        return workload.load_state(state, stored, self.partners, taken={*wrapped, *paged})

    def _converted(self, tensor: torch.Tensor, kept_in: str | None = None) -> torch.Tensor:
        if is_complex(tensor):
            dtype = torch.complex128 if self.dtype == "float64" else torch.complex64
            return tensor.to(dtype) if self._cast_to else tensor
        if self._cast_to and tensor.is_floating_point():
            tensor = tensor.to(getattr(torch, kept_in) if kept_in else self._cast_to)
        if self.setup.memory_format != "channels_last" or tensor.dim() not in (4, 5):
            return tensor
        if not hasattr(torch, "channels_last_3d"):
            raise SetupError(f"torch {torch.__version__} has no channels_last memory format.")
        return tensor.contiguous(
            memory_format=torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
        )

    def fresh_batch(self, batch: Any = None) -> Any:
        """(args, kwargs, targets) on the device. A pass may overwrite them."""
        layouts = InputLayouts(self.batch, self.job.input_layout)

        def placed(name: str, tensor: torch.Tensor) -> torch.Tensor:
            converted = self._converted(tensor)
            device = torch.device("cpu") if name in self.inputs_on_cpu else self.device
            if not is_strided(tensor) or is_complex(tensor):
                return converted.clone().to(device)
            given = tensor if self.setup.memory_format == "contiguous" else converted
            stride, offset = layouts.of(name, given)
            return laid_out(converted, stride, converted.dtype, device, offset)

        return nest.mapped(batch or self.batch, placed)

    def reset(self, within: torch.nn.Module) -> None:
        """Undo what earlier passes did to a module and all inside it, and to the random state."""
        with compat.unobserved():
            self._take_weights_back(within)
            for module in within.modules():
                if id(module) in self._snapshots:
                    self._snapshots[id(module)].restore()
        for module, name, rate in self.dropout_rates if self.draws == "own" else ():
            setattr(module, name, rate)
        self.reseed()

    def drop_gradients(self, within: torch.nn.Module) -> None:
        for parameter in within.parameters():
            parameter.grad = None

    def _take_weights_back(self, within: torch.nn.Module) -> None:
        """Give new memory and a new program to each weight that a backend repacked in place.

        The backend remembers the repacking, by program or by address, and would misread restored values.
        """
        repacked = [parameter for parameter in within.parameters() if id(parameter) in self._repacked]
        for parameter in repacked:
            self._retired.append(parameter.data)  # so that its address is not used again
            parameter.data = parameter.data.clone()
        if repacked:
            self.programs.forget()
            self._programs_with_dropout.forget()

    def reseed(self) -> None:
        if self.source.seen:
            self.source.seen.rewind()
        seed_everything(self.seed)
        devices.of(self.device).seed(self.seed)

    def initial_parameter(self, name: str) -> torch.Tensor | None:
        if name in self._set_by_mode:
            return self._set_by_mode[name]
        return None if name in self.partners.kept else self._workload.get(workload.state_key(name))

    def changed_parameters(self) -> dict[str, torch.Tensor]:
        changed: dict[str, torch.Tensor] = {}
        for own_name, parameter in self.model.named_parameters():
            name = self.partners.name_of(own_name)
            if is_wrapper(parameter) or name in self.partners.joined or self.pager.is_away(parameter):
                continue
            initial, now = self.initial_parameter(name), on_cpu(parameter)
            if initial is not None and not torch.equal(now.reshape(-1), initial.to(now.dtype).view(-1)):
                changed[name] = parameter
        return changed

    def changed_statistics(self) -> list[str]:
        return [
            self.partners.name_of(f"{path}.{name}".lstrip("."))
            for path, module in self.model.named_modules()
            for name, buffer in compat.own_buffers(module)
            if is_statistic(name) and is_real(buffer) and self._snapshots[id(module)].has_changed(buffer)
        ]

    def restore_after_each_pass(self, changed: Mapping[str, torch.Tensor]) -> None:
        """Have `reset` restore these parameters from now on. Few models change any, so it waits for one."""
        self.is_first_pass = False
        names = {id(parameter): name for name, parameter in changed.items()}
        if self.programs.outside_backend:
            self._repacked.update(names)
        for module in self.model.modules() if names else ():
            for parameter in module.parameters(recurse=False):
                initial = self.initial_parameter(names.get(id(parameter), ""))
                if initial is not None and id(module) in self._snapshots:
                    self._snapshots[id(module)].also_restore(parameter, initial.clone())

    @contextlib.contextmanager
    def dropout_on(self) -> Iterator[None]:
        """Switch dropout back on, for passes that no reference has to follow."""
        kept = self.draws, self.programs, torch.backends.cudnn.enabled
        self.draws, self.programs = "own", self._programs_with_dropout
        # cuDNN's RNNs draw from one state for the whole process, which cannot be saved and put back.
        has_rnn = any(isinstance(module, torch.nn.RNNBase) for module, _, _ in self.dropout_rates)
        torch.backends.cudnn.enabled &= not (
            (has_rnn or self.has_fused_dropout) and self.job.model.source == "live"
        )
        try:
            yield
        finally:
            self.draws, self.programs, torch.backends.cudnn.enabled = kept

    def layer_units(self) -> list[str]:
        """The modules to convert singly for a recording by layer: all leaves, or none in eager mode."""
        if self.execution.sees_ops:
            return []
        return [name for name, module in self.modules.items() if name != LOSS and not list(module.children())]
