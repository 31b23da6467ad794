"""A JAX function: once jitted as it is, and once with each value of its jaxpr returned too."""

from __future__ import annotations

import inspect
import os
from typing import Any, Callable

import numpy as np

from ..base import nest
from ..models.from_file import built_by
from ..models.tensor_files import to_tensor
from ..protocol.error_hints import as_setup_error, require
from ..protocol.errors import SetupError
from ..protocol.formats import AS_BUILT
from ..protocol.keys import STEP, Key
from ..protocol.ports import seed_key, value_key
from .jaxpr_values import JaxprValues, is_float
from .port import Port


def run(port: Port) -> None:
    job = port.job
    os.environ.setdefault("JAX_PLATFORMS", job.device.partition(":")[0])  # or it looks for accelerators
    jax = require("jax", "model=jax")
    port.reply.environment["jax"] = jax.__version__
    if job.dtype == "float64":
        jax.config.update("jax_enable_x64", True)
    with as_setup_error(f"JAX cannot start device={job.device}"):
        jax.config.update("jax_default_device", jax.devices()[int(job.device.partition(":")[2] or 0)])
    built = built_by(port.path, job.model.args, job.seed)
    if not (isinstance(built, (tuple, list)) and len(built) == 2 and callable(built[0])):
        raise SetupError(f"For model=jax, build() in {port.path} must return (function, weights).")
    with port.running():
        _Program(jax, port, *built).run()


class _Program:
    """The function, with its float weights and inputs as one dict of what can be differentiated."""

    def __init__(self, jax: Any, port: Port, function: Callable[..., Any], weights: Any) -> None:
        self._jax, self._port, self._function = jax, port, function
        leaves, self._structure = jax.tree_util.tree_flatten_with_path(weights)
        self._leaves = {self._name(path): leaf for path, leaf in leaves}
        self._arguments = nest.packed(*port.arguments())
        self._given = {"param_grad": {}, "grad_input": {}, "other": {}}  # type: dict[str, dict[str, Any]]
        for name, leaf in self._leaves.items():
            if hasattr(leaf, "dtype") and is_float(jax, leaf):
                self._given["param_grad"][name] = self._cast(leaf)
                port.add_weight(name, np.asarray(self._given["param_grad"][name]))
        for name, array in nest.leaves_in(self._arguments, np.ndarray):
            role = "grad_input" if is_float(jax, array) else "other"
            self._given[role][name] = self._cast(array) if is_float(jax, array) else jax.numpy.asarray(array)

    def _name(self, path: Any) -> str:
        return str(self._jax.tree_util.keystr(path, simple=True, separator=".")) or "0"

    def _cast(self, values: Any) -> Any:
        """float32 is the default, so it leaves narrower weights as they are."""
        dtype = self._port.job.dtype
        return self._jax.numpy.asarray(values, None if dtype in (AS_BUILT, "float32") else dtype)

    def _call(self, floats: dict[str, dict[str, Any]], others: dict[str, Any]) -> dict[str, Any]:
        leaves = [floats["param_grad"].get(name, leaf) for name, leaf in self._leaves.items()]
        inputs = {**floats["grad_input"], **others}
        args, kwargs = nest.unpacked(nest.mapped(self._arguments, lambda name, _: inputs[name], np.ndarray))
        weights = self._structure.unflatten(leaves)
        try:
            inspect.signature(self._function).bind(weights, *args, **kwargs)
        except TypeError:  # it has its own names for them
            args, kwargs = (*args, *kwargs.values()), {}
        outputs = self._jax.tree_util.tree_leaves_with_path(self._function(weights, *args, **kwargs))
        return {self._name(path): self._jax.numpy.asarray(leaf) for path, leaf in outputs}

    def run(self) -> None:
        jax, port = self._jax, self._port
        others, floats = (
            self._given["other"],
            {role: self._given[role] for role in ("param_grad", "grad_input")},
        )
        as_it_is = jax.jit(self._call)(floats, others)
        values = JaxprValues(jax, self._call, floats, others)
        seeds = self._seeds(as_it_is) if port.job.backward else {}
        outputs, inner, gradients = values.evaluated(seeds)
        port.add_outputs(
            *({name: np.asarray(each) for name, each in side.items()} for side in (outputs, as_it_is))
        )
        for name, value in inner.items():
            port.add_value(name, np.asarray(value))
        for name, gradient in gradients.items():
            port.writer.add(value_key(name).total_gradient, to_tensor(np.asarray(gradient)))
        if seeds:
            self._add_gradients(floats, others, seeds)

    def _seeds(self, outputs: dict[str, Any]) -> dict[str, Any]:
        """Random gradients for the outputs, as multiples of 1/128, which every dtype holds exactly."""
        generator, seeds = np.random.RandomState(self._port.job.seed), {}
        for name, output in outputs.items():
            if is_float(self._jax, output):
                valid = self._port.padding.valid_in(output.shape)
                seed = generator.randint(-128, 129, output.shape) / 128 * (1 if valid is None else valid)
                seeds[name] = self._jax.numpy.asarray(seed, output.dtype)
        return seeds

    def _add_gradients(self, floats: Any, others: Any, seeds: dict[str, Any]) -> None:
        def backward(floats: Any, others: Any, seeds: Any) -> Any:
            def differentiable(floats: Any) -> dict[str, Any]:
                return {name: each for name, each in self._call(floats, others).items() if name in seeds}

            return self._jax.vjp(differentiable, floats)[1](seeds)[0]

        for name, seed in seeds.items():
            self._port.writer.add(seed_key(name), to_tensor(np.asarray(seed)))
        for role, gradients in self._jax.jit(backward)(floats, others, seeds).items():
            for name, gradient in gradients.items():
                self._port.writer.add(Key(STEP, 0, role, name), to_tensor(np.asarray(gradient)))
