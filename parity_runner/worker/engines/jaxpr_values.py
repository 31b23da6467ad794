"""Every value of a JAX function and its gradient, from evaluating its jaxpr equation by equation."""

from __future__ import annotations

import importlib
import os
from typing import Any, Callable, Sequence

from ..protocol import thresholds

# Calls that only group equations, with the parameter that holds them. A custom derivative stays whole.
_GROUPS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}
_ONLY_COPY = ("broadcast_in_dim", "convert_element_type", "copy", "stop_gradient")
_MOST_UNROLLED = 256  # steps of a scan. Stacked layers are fewer, and a longer one runs over time.


def is_float(jax: Any, value: Any) -> bool:
    return bool(jax.numpy.issubdtype(value.dtype, jax.numpy.floating))


class JaxprValues:
    """Values are named by their place in the order of computing, their primitive and their source line."""

    def __init__(self, jax: Any, function: Callable[..., Any], floats: Any, others: Any) -> None:
        self._jax, self._given = jax, (floats, others)
        self._jaxpr, self._shapes = jax.make_jaxpr(function, return_shape=True)(floats, others)
        self._literal = importlib.import_module("jax.extend.core").Literal
        self._sources = importlib.import_module("jax.extend.source_info_util")

    def evaluated(self, seeds: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """The outputs, the inner values, and the gradients of those if the outputs get `seeds`."""
        jax = self._jax

        def with_gradients(given: Any, seeds: dict[str, Any]) -> Any:
            def tapped(taps: dict[str, Any]) -> Any:
                outputs, inner = self._run(given, taps)
                return {name: outputs[name] for name in seeds}, (outputs, inner)

            # The gradient of a zero that is added to a value is the gradient of that value.
            shapes = jax.eval_shape(lambda given: self._run(given, {})[1], given)
            zeros = {name: jax.numpy.zeros(each.shape, each.dtype) for name, each in shapes.items()}
            _, backward, found = jax.vjp(tapped, zeros, has_aux=True)
            return (*found, backward(seeds)[0])

        forward = jax.jit(lambda given, seeds: (*self._run(given, {}), {}))
        outputs, inner, gradients = (jax.jit(with_gradients) if seeds else forward)(self._given, seeds)
        return outputs, {name: inner[name] for name in self._inner}, gradients  # JAX sorts a dict's keys

    def _run(self, given: Any, taps: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        tree = self._jax.tree_util
        self._taps, self._inner = taps, {}  # type: dict[str, Any], dict[str, Any]
        floats, others = given
        self._from_batch = {id(each): each for each in tree.tree_leaves((floats["grad_input"], others))}
        outputs = self._evaluate(self._jaxpr, tree.tree_leaves(given))
        return tree.tree_unflatten(tree.tree_structure(self._shapes), outputs), self._inner

    def _evaluate(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*getattr(closed, "consts", ()), *arguments)))

        def read(variable: Any) -> Any:
            return variable.val if isinstance(variable, self._literal) else known[variable]

        for equation in jaxpr.eqns:
            known.update(zip(equation.outvars, self._results_of(equation, list(map(read, equation.invars)))))
        return list(map(read, jaxpr.outvars))

    def _results_of(self, equation: Any, operands: list[Any]) -> list[Any]:
        primitive, parameters = equation.primitive, equation.params
        if primitive.name in _GROUPS:
            return self._evaluate(parameters[_GROUPS[primitive.name]], operands)
        if primitive.name == "scan" and 0 < parameters["length"] <= _MOST_UNROLLED:
            return self._unrolled(equation, operands)
        results = self._bound(equation, operands)
        if any(id(operand) in self._from_batch for operand in operands):  # or it is a weight in another form
            results = [self._kept(equation, result) for result in results]
            self._from_batch.update({id(result): result for result in results})
        return results

    def _bound(self, equation: Any, operands: list[Any]) -> list[Any]:
        primitive = equation.primitive
        with equation.ctx.manager:
            results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        return list(results) if primitive.multiple_results else [results]

    def _kept(self, equation: Any, value: Any) -> Any:
        is_worth_it = is_float(self._jax, value) and value.size >= thresholds.SHORTEST_ROW
        if not is_worth_it or equation.primitive.name in _ONLY_COPY:
            return value
        place = self._sources.summarize(equation.source_info).partition(" ")[0].rpartition(os.sep)[2]
        name = f"{len(self._inner)}: {equation.primitive.name}" + (f" at {place}" if place else "")
        self._inner[name] = value
        return value + self._taps[name] if name in self._taps else value

    def _unrolled(self, equation: Any, operands: list[Any]) -> list[Any]:
        parameters = equation.params
        first, last = parameters["num_consts"], parameters["num_consts"] + parameters["num_carry"]
        constants, carried, stacks, steps = operands[:first], operands[first:last], operands[last:], {}
        for step in range(parameters["length"])[:: -1 if parameters["reverse"] else 1]:
            slices = [stack[step] for stack in stacks]
            self._from_batch.update(
                {id(s): s for s, stack in zip(slices, stacks) if id(stack) in self._from_batch}
            )
            results = self._evaluate(parameters["jaxpr"], [*constants, *carried, *slices])
            carried, steps[step] = results[: len(carried)], results[len(carried) :]
        stacked = [self._jax.numpy.stack(each) for each in zip(*(steps[step] for step in sorted(steps)))]
        self._from_batch.update({id(each): each for each in stacked})
        return [*carried, *stacked]
