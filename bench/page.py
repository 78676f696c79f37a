"""Times the report page in Chromium, for a profile of at least 50,000 ops.

By default it profiles a recurrent cell over enough time steps. Exits with 1 if the page takes 3 s
or more to open.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from playwright.sync_api import Page, sync_playwright
from torch.jit._script import script

from bench.measure import Results, command

TARGET_OPS = 50_000
TARGET_SECONDS = 3.0


class Recurrent(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = torch.nn.Linear(32, 32)

    def forward(self, steps: torch.Tensor) -> torch.Tensor:
        state = torch.zeros_like(steps[0])
        for step in steps.unbind():
            state = torch.tanh(self.cell(state) + step)
        return state


def make_profile(folder: Path) -> Path:
    model, profile = folder / "recurrent.pt", folder / "profile.json"
    script(Recurrent()).save(str(model))
    shape = f"{TARGET_OPS // 9 + 50}x64x32"
    command("profile", model, "--input", shape, "-o", profile)
    return profile


def seconds_until_drawn(page: Page, action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    return time.perf_counter() - start


def visit(page: Page, path: Path) -> dict[str, float]:
    actions: dict[str, Callable[[], object]] = {
        "open": lambda: page.goto(path.as_uri()),
        "show the ops": page.get_by_role("tab", name="Ops").click,
        "sort by time": page.get_by_role("button", name="time", exact=True).click,
        "search": lambda: page.get_by_role("searchbox").fill("backward"),
    }
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable")
    seconds = {name: seconds_until_drawn(page, action) for name, action in actions.items()}
    # Unlike the others, this does not grow with the machine's load.
    metrics = {m["name"]: m["value"] for m in devtools.send("Performance.getMetrics")["metrics"]}
    return seconds | {"the page's CPU time for all of these": metrics["ThreadTime"]}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("profile", nargs="?", type=Path)


def run(args: argparse.Namespace) -> bool:
    results = Results(args, device=f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        profile = args.profile or make_profile(Path(folder))
        path = Path(folder) / "report.html"
        start = time.perf_counter()
        command("report", profile, "-o", path)
        seconds = time.perf_counter() - start
        results.add("page", "write", {"seconds": seconds, "mib": path.stat().st_size / 2**20})

        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        visits = []
        for _ in range(5):
            with browser.new_page() as page:
                visits.append(visit(page, path))
                ops = page.evaluate("JSON.parse(byId('data').textContent).ops.length - 1")
    medians = {name: statistics.median(each[name] for each in visits) for name in visits[0]}
    results.add("page", f"{ops} ops, seconds", medians)
    return bool(ops < TARGET_OPS or medians["open"] >= TARGET_SECONDS)
