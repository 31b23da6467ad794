"""report.html, one file that loads nothing, and a fragment for notebooks."""

import base64
import gzip
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from markupsafe import Markup

from ..tables.tables import Tables
from ..verdicts import FAULTS, UNDECIDED, VERDICTS
from ..wording import printable
from .breaking import what_breaks_it
from .coverage import coverage_of
from .error_maps import error_maps
from .grid import verdict_grid
from .listings import graph_listing, job_listing, pair_listing, tensor_listing
from .log_probs import effect_rows
from .plots import pass_plots, sweep_plots
from .ranks import rank_rows
from .run import Run, runs_of
from .run_summary import ONE_PAGE, ONE_SCREEN, REPRODUCER, Limits, summary_lines
from .sides import environment_rows, title
from .step_plots import step_plots
from .sweep import Sweep
from .templates import ASSETS, rendered, template
from .token_plots import token_plots

_POINTS_PER_PLOT = 400  # about one to a pixel
# A sweep's page holds every run, since their folders may be on other machines. The runs share these rows.
_SWEEP_ROWS = 300_000
_FEWEST_ROWS = 20


def run_fragment(tables: Tables) -> str:
    """One run's summary, with inline styles and no script, as notebooks need."""
    run = runs_of(tables)[0]
    colour = "#c62828" if run.verdict in FAULTS else "#9a6700" if run.verdict in UNDECIDED else "#1a7f37"
    lines = summary_lines(run, ONE_SCREEN)
    return template("fragment.html").render(run=run, title=title(run), summary_lines=lines, colour=colour)


def page(sweep: Sweep, folder: Path) -> Iterator[str]:
    """report.html in pieces, so that a large sweep's page is never whole in memory."""
    script = (ASSETS / "report.js").read_text(encoding="utf-8")
    frame = {
        "style": Markup((ASSETS / "report.css").read_text(encoding="utf-8")),
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "verdicts": VERDICTS,
    }
    whole = template("page.html")
    if len(sweep.runs) == 1:
        run = sweep.runs[0]
        return whole.generate(frame, title=f"{run.verdict}: {title(run)}", body=_run_section(run, folder))
    return whole.generate(
        frame,
        title=f"{sweep.title()}: {sweep.tally()}",
        body=_sweep_section(sweep),
        jobs=_packed_runs(sweep, folder),
    )


def _reproducer_links(run: Run, folder: Path) -> dict[str, Markup]:
    """By its line in the summary. A run or a sweep that was moved has taken its scripts along."""
    written_to = Path(run.row["output_dir"] or folder)
    links = {}
    for name in filter(None, (culprit["reproducer"] for culprit in run.culprits)):
        places = (home / name for home in (folder / written_to.name, written_to, folder))
        if script := next(filter(os.path.isfile, places), None):
            address = "./" + quote(os.fsencode(os.path.relpath(script, folder)))
            links[REPRODUCER + printable(name)] = Markup('{}<a href="{}">{}</a>').format(
                REPRODUCER, address, printable(name)
            )
    return links


def _run_section(run: Run, folder: Path, most_rows: int | None = None) -> Markup:
    tensors = run.tensors()
    environment = environment_rows(run)
    most_points = min(_POINTS_PER_PLOT, most_rows or _POINTS_PER_PLOT)
    return rendered(
        "run.html",
        run=run,
        title=title(run),
        summary_lines=summary_lines(run, Limits(modules=ONE_PAGE.modules)),
        links=_reproducer_links(run, folder),
        maps=error_maps(run),
        plots=pass_plots(run, tensors, most_points),
        steps=step_plots(run, most_points),
        tokens=token_plots(run, most_points),
        effects=effect_rows(run),
        present=[verdict for verdict in VERDICTS if any(row["verdict"] == verdict for row in tensors)],
        tensors=tensor_listing(tensors, most_rows),
        graph=graph_listing(run, most_rows),
        pairs=pair_listing(run, most_rows),
        ranks=rank_rows(run),
        differing=[row for row in environment if row[1] != row[2]],
        shared=[row[:2] for row in environment if row[1] == row[2]],
    )


def _sweep_section(sweep: Sweep) -> Markup:
    return rendered(
        "sweep.html",
        sweep=sweep,
        grid=verdict_grid(sweep),
        plotted=sweep_plots(sweep),
        jobs=job_listing(sweep),
        coverage=coverage_of(sweep),
        what_breaks_it=what_breaks_it(sweep),
    )


def _packed_runs(sweep: Sweep, folder: Path) -> Iterator[str]:
    """Each run's section, compressed, so that the browser parses nothing until that run is opened."""
    for run in sweep.runs:
        section = _run_section(run, folder, max(_FEWEST_ROWS, _SWEEP_ROWS // len(sweep.runs)))
        packed = gzip.compress(section.encode(errors="backslashreplace"), compresslevel=6, mtime=0)
        yield base64.b64encode(packed).decode()
