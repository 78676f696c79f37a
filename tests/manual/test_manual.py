"""The manual's `console` blocks print what they show, apart from numbers and names of machines."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# Later ones use the files of earlier ones.
TASKS = ["fit", "profiling", "advice", "prediction", "command"]
FIGURE = r"[-+]?\d[\d.,]*( ?(%|[KMGT]i?B|B|[mun]?s)\b)?"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pattern_of(line):
    line = " ".join(re.sub(FIGURE, "#", line).split())
    return ".*".join(map(re.escape, line.split("...")))


def test_each_task_prints_what_its_page_shows(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    for page in (ROOT / "docs" / f"{name}.md" for name in TASKS):
        for code in blocks(page, "python"):
            if named := re.match(r"# (\w+\.py)\n", code):
                (tmp_path / named[1]).write_text(code)
        runs = re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]
        assert runs, page
        for command, *shown in map(str.splitlines, runs):
            # As with the command that pip installs.
            line = re.sub(
                "^python", sys.executable, re.sub("^lowtide run", "python -m lowtide run", command)
            )
            output = subprocess.check_output(
                line, shell=True, cwd=tmp_path, env=environment, text=True, stderr=subprocess.STDOUT
            )
            printed = (" ".join(re.sub(FIGURE, "#", each).split()) for each in output.splitlines())
            for expected in (line for line in shown if line not in ("", "...")):
                found = any(re.fullmatch(pattern_of(expected), each) for each in printed)
                assert found, f"{command}: no {expected!r} in\n{output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
