"""Tables come back as they were written, and no failure leaves half of a write."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sample_tables import sample_run, sample_sweep

from parity_runner.tables.columns import FORMAT_VERSION, SCHEMAS
from parity_runner.tables.store import TableError, concat, read_tables, write_tables

FILES = sorted(f"{name}.parquet" for name in SCHEMAS)

# Copies the tables in argv[1] to argv[2], and is killed just before its file operation number argv[3].
KILLED_WRITER = """
import os, signal, sys
from parity_runner.tables.store import read_tables, write_tables
tables, remaining = read_tables(sys.argv[1]), int(sys.argv[3])
def count(event, arguments):
    global remaining
    if event in ("open", "os.rename", "os.rmdir") and str(arguments[0]).startswith(sys.argv[2]):
        remaining -= 1
        if remaining < 0:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count)
write_tables(tables, sys.argv[2])
"""

# The same copy, where no file may grow past 20 kB: the runs fit, and the tensors do not.
LIMITED_WRITER = """
import resource, sys
from parity_runner.tables.store import TableError, read_tables, write_tables
tables = read_tables(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
try:
    write_tables(tables, sys.argv[2])
except TableError as error:
    print(error)
"""

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL and resource limits")


def python(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def test_tables_come_back_as_written(tmp_path):
    tables, folder = sample_run("mismatch"), tmp_path / "new" / "été 1"
    write_tables(sample_run(), folder)
    write_tables(tables, folder)
    assert read_tables(folder) == tables
    assert listing(folder) == FILES


def test_concat_keeps_every_row_in_order():
    parts = [sample_run("mismatch", layers=3), sample_run(layers=2)]
    union = concat(parts)
    assert union.runs["verdict"].to_pylist() == ["mismatch", "round_off"]
    assert (union.tensors.num_rows, union.culprits.num_rows, union.graph.num_rows) == (10, 1, 2)
    assert concat([concat([]), *parts]) == union


@posix_only
def test_a_kill_at_any_step_leaves_the_old_tables_or_the_new(tmp_path):
    old, new = sample_run(), sample_run("mismatch")
    write_tables(new, tmp_path / "source")
    survivors = []
    for step in range(30):
        folder = tmp_path / f"killed-{step}"
        write_tables(old, folder)
        writer = python(KILLED_WRITER, tmp_path / "source", folder, step)
        if writer.returncode == 0:
            break
        assert writer.returncode == -signal.SIGKILL, writer.stderr
        survivors.append(read_tables(folder))
        assert all(pq.ParquetFile(path).read().schema for path in folder.rglob("*.parquet"))
        write_tables(old, folder)
        assert (read_tables(folder), listing(folder)) == (old, FILES)
    assert survivors == [old] * survivors.count(old) + [new] * survivors.count(new)
    assert min(survivors.count(old), survivors.count(new)) >= len(FILES)


@posix_only
def test_running_out_of_room_keeps_the_earlier_tables(tmp_path):
    earlier = sample_run()
    write_tables(earlier, tmp_path / "out")
    write_tables(sample_run(layers=5000), tmp_path / "source")
    for folder in ("out", "fresh"):
        writer = python(LIMITED_WRITER, tmp_path / "source", tmp_path / folder)
        assert re.fullmatch(r"Cannot write the tables to .*: File too large\.\n", writer.stdout), (
            writer.stderr
        )
    assert (read_tables(tmp_path / "out"), listing(tmp_path / "out")) == (earlier, FILES)
    assert listing(tmp_path / "fresh") == []


def test_an_older_report_opens_with_nulls(tmp_path):
    pq.write_table(pa.table({"run_id": ["a"], "verdict": ["identical"]}), tmp_path / "runs.parquet")
    pq.write_table(pa.table({"run_id": ["a"], "module": ["fc"]}), tmp_path / "tensors.parquet")
    tables = read_tables(tmp_path)
    assert {name: getattr(tables, name).schema for name in SCHEMAS} == SCHEMAS
    assert tables.tensors.select(["module", "error"]).to_pylist() == [{"module": "fc", "error": None}]
    assert tables.culprits.num_rows == 0


def test_a_newer_format_is_refused(tmp_path):
    write_tables(sample_run(format_version=FORMAT_VERSION + 1), tmp_path)
    with pytest.raises(TableError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade"):
        read_tables(tmp_path)


def flip_a_bit_of_the_data(path):
    column = pq.read_metadata(path).row_group(0).column(1)
    data = bytearray(path.read_bytes())
    data[column.dictionary_page_offset + column.total_compressed_size - 1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (Path.unlink, "tensors.parquet is missing"),
        (lambda path: path.write_bytes(b""), "tensors.parquet is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), "tensors.parquet is damaged"),
        (flip_a_bit_of_the_data, "tensors.parquet is damaged"),
        (lambda path: pq.write_table(pa.table({"price": [1]}), path), "not a table of parity_runner"),
        (lambda path: pq.write_table(pa.table({"run_id": ["a"], "error": ["big"]}), path), "is damaged"),
        (lambda path: pq.write_table(sample_run().tensors, path), "do not belong together"),
    ],
)
def test_a_harmed_table_is_refused_with_the_cause(tmp_path, harm, message):
    write_tables(sample_run(), tmp_path)
    harm(tmp_path / "tensors.parquet")
    with pytest.raises(TableError, match=message):
        read_tables(tmp_path)


def test_an_unknown_verdict_is_refused(tmp_path):
    write_tables(sample_run().with_run_columns(verdict="fine"), tmp_path)
    with pytest.raises(TableError, match="'fine' is not a verdict"):
        read_tables(tmp_path)


def test_a_path_that_is_no_folder_is_refused(tmp_path):
    with pytest.raises(TableError, match="does not exist"):
        read_tables(tmp_path / "absent")
    (tmp_path / "file").touch()
    with pytest.raises(TableError, match="is not a folder"):
        read_tables(tmp_path / "file")
    with pytest.raises(TableError, match="Cannot write the tables"):
        write_tables(sample_run(), tmp_path / "file")


def test_storing_and_showing_import_neither_pandas_nor_torch(tmp_path):
    write_tables(sample_sweep(), tmp_path / "in")
    program = """
import sys
from parity_runner.cli.stored import main
assert main(["report", sys.argv[1], "-o", sys.argv[2]]) == main(["diff", *sys.argv[1:]]) == 0
print({"pandas", "torch"} & set(sys.modules))
"""
    result = python(program, tmp_path / "in", tmp_path / "out")
    assert result.stdout.endswith("set()\n"), result.stdout + result.stderr


def test_every_column_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "tables.md").read_text(encoding="utf-8")
    for name, schema in SCHEMAS.items():
        section = page.split(f"## {name}.parquet")[1].split("\n## ")[0]
        assert re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE) == schema.names
