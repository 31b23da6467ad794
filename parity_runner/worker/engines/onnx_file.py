"""An existing ONNX file in ONNX Runtime: once as it is, and once with every value made an output."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from ..base import nest
from ..models.functions import names_by_position
from ..protocol import thresholds
from ..protocol.error_hints import as_setup_error, require
from ..protocol.errors import SetupError
from .port import Port, is_numeric

_QUANTISED = re.compile("uantize|Integer|NBits|^QLinear")
_FOLDER_OF_WEIGHTS = "session.model_external_initializers_file_folder_path"


def run(port: Port) -> None:
    onnx, runtime = (require(name, "model=onnx", "onnx onnxruntime") for name in ("onnx", "onnxruntime"))
    port.reply.environment["onnxruntime"] = runtime.__version__
    runtime.disable_telemetry_events()
    with as_setup_error(f"Cannot load {port.path}, which is damaged or is not an ONNX model"):
        model = onnx.load(str(port.path), format="protobuf", load_external_data=False)
        if not model.graph.output:
            raise ValueError("its graph has no output")
        session = _start(runtime, port, str(port.path), is_optimised=True)
        for weight in model.graph.initializer:
            copy = onnx.TensorProto()
            copy.CopyFrom(weight)  # or reading it would pull its values into the model
            port.add_weight(weight.name, onnx.numpy_helper.to_array(copy, str(port.path.parent)))
    if any(_QUANTISED.search(node.op_type) for node in model.graph.node):
        port.reply.notes.append("The file is quantised, and that error cannot be told from a wrong value.")
    feeds, outputs = _feeds(onnx, port, model, session), [each.name for each in model.graph.output]
    inner = [name for name in _values_from_inputs(model, feeds) if name not in outputs]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    with port.running():
        as_it_is = _by_name(outputs, session.run(outputs, feeds))
        del session
        values = _start(runtime, port, model.SerializeToString(), is_optimised=False).run(None, feeds)
        port.add_outputs(_by_name(outputs, values), as_it_is)
        for name, value in zip(inner, values[len(outputs) :]):
            if is_numeric(value) and value.dtype.kind == "f" and value.size >= thresholds.SHORTEST_ROW:
                port.add_value(name, value)


def _by_name(names: list[str], values: list[Any]) -> dict[str, np.ndarray]:
    """An output may be a sequence of tensors."""
    return {
        name: value
        for name, value in nest.leaves_in(dict(zip(names, values)), np.ndarray)
        if is_numeric(value)
    }


def _start(runtime: Any, port: Port, model: str | bytes, is_optimised: bool) -> Any:
    kind, _, index = port.job.device.partition(":")
    provider = f"{kind.upper()}ExecutionProvider"
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = port.job.threads or 0, 4
    if not is_optimised:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry(_FOLDER_OF_WEIGHTS, str(port.path.parent))
    has_tf32 = port.job.determinism.matmul_tf32 is not False
    settings = {"device_id": int(index or 0), "use_tf32": int(has_tf32)} if kind == "cuda" else {}
    session = None
    if provider in runtime.get_available_providers():
        session = runtime.InferenceSession(model, options, providers=[(provider, settings)])
    if session is None or provider not in session.get_providers():  # it would fall back to the CPU
        raise SetupError(f"device={port.job.device} needs ONNX Runtime's {provider}, which is not available.")
    session.disable_fallback()
    return session


def _feeds(onnx: Any, port: Port, model: Any, session: Any) -> dict[str, np.ndarray]:
    """The batch's tensors for the file's inputs: by name, and the rest in order."""
    args, kwargs = port.arguments()
    names = names_by_position(port.argument_names)
    given = dict(nest.leaves_in({**dict(zip(names, args)), **kwargs}, np.ndarray))
    wanted = {each.name: each.shape for each in session.get_inputs()}
    lacking, left = [n for n in wanted if n not in given], [n for n in given if n not in wanted]
    if len(lacking) > len(left):
        raise SetupError(
            f"{port.path.name} takes {', '.join(wanted)}, and the batch has only {', '.join(given)}. "
            "Give a batch with all of them, with data=tensors or the reference's inputs()."
        )
    types = {each.name: each.type.tensor_type.elem_type for each in model.graph.input}
    feeds = {}
    for name, shape in wanted.items():
        source = name if name in given else left[lacking.index(name)]
        array = given[source]
        fits = len(shape) == array.ndim and all(
            a == b or not isinstance(a, int) for a, b in zip(shape, array.shape)
        )
        if shape and not fits:
            raise SetupError(
                f"{port.path.name} takes `{name}` with shape {shape}, "
                f"and the batch's `{source}` has {list(array.shape)}."
            )
        feeds[name] = np.array(array, onnx.helper.tensor_dtype_to_np_dtype(types[name]), order="C")
    return feeds


def _values_from_inputs(model: Any, feeds: dict[str, np.ndarray]) -> list[str]:
    """The values that depend on the batch, in order. The others are weights in another form."""
    found: dict[str, None] = {}
    for node in model.graph.node:
        has_subgraph = any(each.HasField("g") for each in node.attribute)  # which may read any value
        if has_subgraph or any(name in found or name in feeds for name in node.input):
            found.update(dict.fromkeys(filter(None, node.output)))
    return list(found)
