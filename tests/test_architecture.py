"""The two examples in docs/architecture.md work, once each is listed where the page says."""

import re
import shutil
from pathlib import Path

import pytest
from nets import model_file, randn
from torch import nn

from parity_runner import candidates, compare
from parity_runner.comparison import plan

PAGE = Path(__file__).parent.parent / "docs" / "architecture.md"
CHECK, KIND = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)


def as_file_in(package, text):
    names = {"__package__": f"parity_runner.{package}", "__name__": f"parity_runner.{package}.example"}
    exec(text, names)
    return names


@pytest.mark.parametrize(("most_calls", "verdict"), [("100_000", "round_off"), ("1", "inconclusive")])
def test_the_new_check(monkeypatch, most_calls, verdict):
    check = as_file_in("comparison.checks", CHECK.replace("100_000", most_calls))["check_call_count"]
    monkeypatch.setattr(plan, "PLAN", [*plan.PLAN, (check, [plan.ran])])
    assert compare(nn.Linear(8, 8), randn(6, 8)).verdict == verdict


def test_the_new_kind_of_candidate(run, monkeypatch, tmp_path):
    monkeypatch.setattr(candidates, "KINDS", (as_file_in("candidates", KIND)["Zipped"], *candidates.KINDS))
    model = model_file("nn.Linear(8, 8)")
    run(model, save_trace=str(tmp_path / "trace"))
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "trace")
    assert run(model, load_trace=archive).verdict == "round_off"
