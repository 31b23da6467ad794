"""JUnit XML, a test case per job, which passes exactly when the job's exit status is 0."""

from xml.etree import ElementTree

from ..verdicts import UNDECIDED
from ..wording import one_line
from .run import Run
from .run_summary import long_summary
from .sweep import Sweep


def junit_xml(sweep: Sweep) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="parity_runner", tests=str(len(sweep.runs)))
    suite.extend([_test_case(run, label) for run, label in zip(sweep.runs, sweep.labels, strict=True)])
    for total, tag in [("failures", "failure"), ("errors", "error"), ("skipped", "skipped")]:
        suite.set(total, str(len(suite.findall(f"testcase/{tag}"))))
    suite.set("time", f"{sum(run.row['duration_s'] or 0 for run in sweep.runs):.3f}")
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _test_case(run: Run, label: str) -> ElementTree.Element:
    seconds = f"{run.row['duration_s'] or 0:.3f}"
    case = ElementTree.Element("testcase", classname="parity_runner", name=label, time=seconds)
    message = one_line(f"{run.verdict}: {run.summary}", 500)
    if run.status:
        tag = "error" if run.verdict in UNDECIDED else "failure"
        ElementTree.SubElement(case, tag, type=run.verdict, message=message).text = long_summary(run)
    elif run.verdict in UNDECIDED:
        ElementTree.SubElement(case, "skipped", message=message)
    else:
        ElementTree.SubElement(case, "system-out").text = long_summary(run)
    return case
