"""JUnit, Markdown, the notebook fragment, and the `report` command that rebuilds the files."""

import math
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from sample_tables import run_full_of_markup, sample_run, sample_sweep, tensor

from parity_runner.cli.stored import main
from parity_runner.tables.store import TableError, concat, read_tables, write_tables
from parity_runner.tables.tables import Tables
from parity_runner.verdicts import VERDICTS
from parity_runner.views.files import write_views
from parity_runner.views.html import run_fragment

VIEWS = ("report.html", "junit.xml", "summary.md")


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def views_of(tables, folder):
    write_views(tables, folder)
    return contents(folder)


def contents(folder):
    return {name: (folder / name).read_text(encoding="utf-8") for name in VIEWS}


def rendered_markdown(tables, folder):
    return Parsed(MarkdownIt().enable("table").render(views_of(tables, folder)["summary.md"]))


def test_junit_follows_each_jobs_exit_status(tmp_path):
    runs = [sample_run(verdict, settings={"seed": seed}) for seed, verdict in enumerate(VERDICTS)]
    runs += [
        sample_run("inconclusive", settings={"seed": 8}, exit_status=0),
        sample_run("nondeterministic", settings={"seed": 8}, exit_status=1),
    ]
    suite = ElementTree.fromstring(views_of(concat(runs), tmp_path)["junit.xml"])[0]
    outcomes = ["failure"] * 3 + ["error"] * 2 + ["system-out"] * 3 + ["skipped", "failure"]
    assert [case[0].tag for case in suite] == outcomes
    assert [suite.get(total) for total in ("tests", "failures", "errors", "skipped")] == ["10", "4", "2", "1"]
    assert [case.get("name") for case in suite][-3:] == ["seed=7", "seed=8", "seed=8 (2)"]
    assert "features.2 (SiLU), backward" in suite[1][0].text


def test_junit_stays_well_formed_whatever_the_messages(tmp_path):
    failure = ElementTree.fromstring(views_of(run_full_of_markup(), tmp_path)["junit.xml"])[0][0][0]
    assert "</script><img src=x" in failure.get("message")


def test_markdown_has_what_a_bug_report_needs(tmp_path):
    text = rendered_markdown(sample_run("mismatch", settings={"data.path": "my images"}), tmp_path).text
    for expected in ("mismatch", "aten.silu_backward float32[4, 8]", "2.9.1", "'data.path=my images'"):
        assert expected in text


@pytest.mark.parametrize("jobs", [1, 2])
def test_markdown_keeps_foreign_text_as_text(tmp_path, jobs):
    page = rendered_markdown(concat([run_full_of_markup(note=f"{n}|*x*") for n in range(jobs)]), tmp_path)
    assert not {"img", "script", "em"} & set(page.tags)
    assert "```|*a*" in page.text
    assert page.tags.count("pre") == 1


def test_a_long_sweeps_markdown_keeps_the_failures(tmp_path):
    runs = [sample_run(settings={"seed": seed}, layers=0) for seed in range(210)]
    page = rendered_markdown(concat([*runs, sample_run("crash", settings={"seed": 210})]), tmp_path)
    assert "\n210\ncrash\n" in page.text
    assert "Left out: 11 jobs" in page.text


def test_the_notebook_fragment_has_the_summary_and_no_script():
    fragment = Parsed(run_fragment(run_full_of_markup()))
    assert set(fragment.tags) == {"div", "b", "p", "table", "tr", "th", "td"}
    assert "It raised </script><img" in fragment.text


@pytest.mark.parametrize("jobs", [0, 1, 2])
def test_views_need_no_column_but_the_verdict(tmp_path, jobs):
    runs = [{"run_id": str(job), "verdict": "error"} for job in range(jobs)]
    views = views_of(Tables.from_rows(runs=runs, tensors=[{"run_id": "0"}][:jobs]), tmp_path)
    assert ElementTree.fromstring(views["junit.xml"])[0].get("errors") == str(jobs)
    assert views["report.html"].endswith("</html>")


def test_any_error_and_allowance_can_be_plotted(tmp_path):
    odd = [0.0, 5e-324, 1e-7, 1.7e308, math.inf, math.nan]
    rows = [tensor(0, "forward", 0, error=error, allowance=allowed) for error in odd for allowed in odd[:-1]]
    page = views_of(sample_run(tensors=rows), tmp_path)["report.html"]
    svg = ElementTree.fromstring(page[page.index("<svg") : page.index("</svg>")] + "</svg>")
    heights = [float(circle.get("cy")) for circle in svg.iter("circle")]
    assert len(heights) == len(rows)
    assert all(0 <= height <= 300 for height in heights)


def test_a_view_that_cannot_be_written_leaves_no_partial_file(tmp_path):
    (tmp_path / "report.html").mkdir()
    with pytest.raises(TableError, match=r"Cannot write .*report\.html"):
        write_views(sample_run(), tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == set(VIEWS)


@pytest.mark.parametrize("tables", [sample_run("mismatch"), sample_sweep()], ids=["run", "sweep"])
@pytest.mark.parametrize("name", ["", "runs.parquet"])
def test_report_rebuilds_the_same_files_from_the_tables_alone(tmp_path, capsys, tables, name):
    write_tables(tables, tmp_path / "copy")
    assert main(["report", str(tmp_path / "copy" / name)]) == 0
    assert contents(tmp_path / "copy") == views_of(tables, tmp_path / "original")
    assert "report.html" in capsys.readouterr().out


def test_report_gathers_the_jobs_of_a_killed_sweep(tmp_path):
    for job in (2, 10):
        write_tables(sample_run(settings={"seed": job}), tmp_path / str(job))
    (tmp_path / "11").mkdir()
    assert main(["report", str(tmp_path)]) == 0
    assert [case.get("name") for case in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")] == [
        "seed=2",
        "seed=10",
    ]


def test_report_merges_folders_but_never_overwrites_other_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = sample_run(settings={"device": "cuda"})
    write_tables(first, "a")
    write_tables(sample_run(settings={"device": "mps"}), "b")
    for _ in range(2):
        assert main(["report", "a", "b", "--output", "both"]) == 0
    assert read_tables("both").runs["device"].to_pylist() == ["cuda", "mps"]
    for arguments, message in [
        (["b", "-o", "a"], "holds the tables of other runs"),
        (["a", "b"], "--output"),
        (["a", "both", "-o", "c"], "twice"),
        (["absent"], "does not exist"),
        ([], "required"),
    ]:
        assert main(["report", *arguments]) == 2
        assert message in capsys.readouterr().err
    assert read_tables("a") == first
