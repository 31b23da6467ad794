"""The Python API's arguments and stored reports, with no model run."""

import numpy as np
import pytest
from sample_tables import sample_run

from parity_runner import load_report
from parity_runner.api.options import job_from
from parity_runner.tables.store import concat, write_tables


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("cuda", "give a dict"),
        ({"model": "vgg16"}, "reference_model"),
        ({"model": {"renam": {"a": "b"}}}, "takes only"),
        ({"python": "elsewhere"}, "command line"),
    ],
)
def test_a_reference_that_cannot_be_followed_is_refused(reference, message):
    with pytest.raises(ValueError, match=message):
        job_from({"reference": reference}, "net", has_reference_model=True)


def test_names_are_mapped_and_the_callers_dict_is_left_alone():
    keys = {"reference": {"model": {"rename": {"body.0": "stem"}}}}
    assert job_from(keys, "net", has_reference_model=True).reference.model.rename == {"body.0": "stem"}
    assert "model" in keys["reference"]


def test_a_sweeps_report_finds_the_files_of_its_worst_job(tmp_path):
    job = tmp_path / "1"
    (job / "kept").mkdir(parents=True)
    (job / "reproduce.py").touch()
    np.savez(job / "kept" / "candidate.npz", x=np.ones(2))
    write_tables(concat([sample_run(), sample_run("mismatch", output_dir=str(job))]), tmp_path)
    report = load_report(tmp_path)
    assert f"reproducer: {job / 'reproduce.py'}" in repr(report)
    assert list(report.kept("candidate")) == ["x"]


def test_a_fault_is_no_pass_in_tables_without_an_exit_status(tmp_path):
    write_tables(sample_run("mismatch", exit_status=None), tmp_path)
    assert not load_report(tmp_path).passed
