"""Tables with known contents, for testing how they are stored and shown."""

import json
import uuid
from datetime import UTC, datetime

from parity_runner.tables.columns import FORMAT_VERSION
from parity_runner.tables.store import concat
from parity_runner.tables.tables import Tables
from parity_runner.verdicts import FAULTS, UNDECIDED, exit_status

# Markup for HTML, rich, Jinja, Markdown, XML and a terminal.
MARKUP = "</script><img src=x onerror=\"document.title='ran'\">[/bold][red]{{7*7}}```|*a*]]>\x1b[2J\x00é"
CULPRIT = "features.2"


def tensor(layer, phase, order, **columns):
    return {
        "module": f"features.{layer}",
        "call": 0,
        "phase": phase,
        "role": "output" if phase == "forward" else "grad_input",
        "name": "0",
        "order": order,
        "module_type": "SiLU",
        "shape": [4, 8],
        "dtype": "float32",
        "verdict": "round_off",
        "cause": "rounding",
        "error": 1e-7 * (1 + layer % 7),
        "allowance": 4e-6,
        "digits": 6.9,
        "worst_index": [1, 2],
        "distinct_values": 1,
        **columns,
    }


def sample_run(
    verdict="round_off", *, layers=12, settings=None, tensors=None, culprits=None, steps=(), **columns
):
    """A run. A verdict that is a fault is charged to CULPRIT's backward."""
    settings = settings or {}
    config = {"device": "cpu", "dtype": "float32", "batch_size": 4, "seed": 0, **settings}
    run = {
        "format_version": FORMAT_VERSION,
        "run_id": uuid.uuid4().hex,
        "started_at": datetime(2025, 1, 2, 3, 4, tzinfo=UTC),
        "duration_s": 1.5,
        "model": settings.get("model", "resnet18"),
        **{key: config[key] for key in ("device", "dtype", "batch_size", "seed")},
        "verdict": verdict,
        "exit_status": exit_status(verdict, FAULTS + UNDECIDED),
        "summary": f"The reason for {verdict}.",
        "output_max_abs_diff": 2.5e-6,
        "max_abs_diff": 3.5e-4,
        "tensors_compared": 2 * layers,
        "repeats": 2,
        "distinct_values": 1,
        "candidate_environment": json.dumps({"torch": "2.9.1", "conv_tf32": True}),
        "reference_environment": json.dumps({"torch": "2.9.1", "conv_tf32": False}),
        "config": json.dumps(
            {**config, "model": {"source": "torchvision"}, "reference": {"device": "cpu", "dtype": "float64"}}
        ),
        "overrides": [f"{key}={value}" for key, value in settings.items()],
    }
    if tensors is None:
        tensors = [tensor(layer, "forward", layer) for layer in range(layers)]
        tensors += [tensor(layer, "backward", 2 * layers - layer) for layer in range(layers)]
    if verdict in FAULTS:
        run |= {"culprit_module": CULPRIT, "culprit_phase": "backward", "culprit_op": "aten.silu_backward"}
        culprits = [culprit(verdict=verdict)] if culprits is None else culprits
        for row in tensors:
            if (row["module"], row["phase"]) == (CULPRIT, "backward"):
                row.update(verdict=verdict, error=1e-2, detail="scaled by 1.01")
    run |= columns
    graph = [{"node": 0, "grad_fn": "SiluBackward0", "module": CULPRIT, "next_nodes": [1]}]
    rows = {"tensors": tensors, "culprits": culprits or [], "graph": graph, "steps": steps}
    return Tables.from_rows(
        runs=[run], **{name: [{**row, "run_id": run["run_id"]} for row in rows[name]] for name in rows}
    )


def culprit(**columns):
    return {
        "verdict": "mismatch",
        "cause": "wrong_value",
        "modules": [CULPRIT],
        "module_type": "SiLU",
        "phase": "backward",
        "op": "aten.silu_backward",
        "arguments": "float32[4, 8]",
        "source": "/env/site-packages/zoo/net.py:12",
        "pattern": "every element scaled by 1.01",
        "error": 1e-2,
        "allowance": 4e-6,
        "reproducer": "reproduce.py",
        **columns,
    }


def error_map(tensor="the output", name="channel"):
    """Of a [4, 6, 100] tensor, with channel 3 wrong, a smaller error in one cell and a NaN in another."""
    cells = [[0.1 if row == 3 else 0] * 50 for row in range(6)]
    cells[0][:2] = 2e-5, None
    axes = [{"dimension": 1, "name": name, "step": 1}, {"dimension": 2, "name": "index", "step": 2}]
    return json.dumps({"tensor": tensor, "shape": [4, 6, 100], "axes": axes, "floor": 1e-5, "cells": cells})


def sample_sweep(verdicts=None, models=("alexnet", "vgg16"), batch_sizes=(1, 4, 16)):
    """`verdicts` gives those that are not round_off, by model and batch size."""
    return concat(
        [
            sample_run(
                (verdicts or {}).get((model, size), "round_off"),
                settings={"model": model, "batch_size": size, "seed": 0},
            )
            for model in models
            for size in batch_sizes
        ]
    )


def run_full_of_markup(**settings):
    """Every text that comes from a user's model or machine holds MARKUP."""
    texts = dict.fromkeys(["module", "module_type", "name", "detail", "cause"], MARKUP)
    return sample_run(
        "crash",
        settings={"model": MARKUP, **settings},
        tensors=[tensor(0, "backward", 0, verdict="crash", **texts)],
        culprits=[
            culprit(
                modules=[MARKUP],
                op=MARKUP,
                source=MARKUP,
                pattern=MARKUP,
                error_map=error_map(MARKUP, MARKUP),
            )
        ],
        culprit_module=MARKUP,
        summary=f"It raised {MARKUP}",
        error=f"Traceback\n  {MARKUP}",
        notes=[MARKUP],
        candidate_warnings=[MARKUP],
        candidate_environment=json.dumps({"torch": MARKUP, MARKUP: MARKUP}),
        output_dir=MARKUP,
    )
