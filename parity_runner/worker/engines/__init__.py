"""Ports that are no torch model. Each engine stores all its values, for `pairing/` to search."""

from __future__ import annotations

from ..base.recording import Recording, Writer
from ..protocol.journal import Journal
from ..protocol.keys import ROOT
from ..protocol.ports import PortRun, RunPort
from ..setup.environment import import_all
from . import array_files, jax_function, onnx_file
from .port import Port

_ENGINES = {"arrays": array_files.run, "onnx": onnx_file.run, "jax": jax_function.run}


def run_port(request: RunPort, journal: Journal) -> PortRun:
    job = request.job
    import_all(job.imports)
    with Writer(request.values, job.max_trace_gb) as writer:
        writer.note(dtype=job.dtype, device=job.device.partition(":")[0])
        port = Port(request, Recording(request.workload), writer, lambda: journal.write(call=[ROOT, 0]))
        _ENGINES[job.model.source](port)
    return port.reply
