"""The manual's `sh` and `python` blocks run, in order. A comment after a command is its verdict."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"
PAGES = [*sorted((DOCS / "guides").glob("*.md")), DOCS / "python.md"]


def run_command(line):
    command, _, verdict = line.partition("  # ")
    done = subprocess.run([sys.executable, *shlex.split(command)[1:]], capture_output=True, text=True)
    assert done.returncode == (1 if verdict else 0), done.stdout + done.stderr
    assert re.search(f"^{verdict}(:| at) ", done.stdout, re.MULTILINE) or not verdict


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
@pytest.mark.slow
def test_a_guides_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    for language, text in blocks:
        if language == "sh":
            for line in text.splitlines():
                run_command(line)
        elif file_name := re.match(r"# (\w+\.py)\n", text):
            Path(file_name[1]).write_text(text)
        else:
            exec(compile(text, page.name, "exec"), {})


def test_links_between_pages_lead_somewhere():
    for page in [DOCS.parent / "README.md", *DOCS.rglob("*.md")]:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)  # code may have `kernel[grid](x)`
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}, (
                    anchor
                )
