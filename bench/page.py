"""Times the report page in Chromium, for a profile of at least 50,000 ops.

    python bench/page.py [PROFILE]

By default it profiles a recurrent cell over enough time steps. Exits with 1 if the page takes 3 s
or more to open.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from playwright.sync_api import Page, sync_playwright
from torch.jit._script import script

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
    command = ["lowtide", "profile", str(model), "--input", shape, "-o", str(profile)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", nargs="?", type=Path)
    given = parser.parse_args().profile
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        profile = given or make_profile(Path(folder))
        path = Path(folder) / "report.html"
        start = time.perf_counter()
        subprocess.run(["lowtide", "report", str(profile), "-o", str(path)], check=True)
        print(f"write: {time.perf_counter() - start:.1f} s, {path.stat().st_size / 2**20:.1f} MiB")

        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        visits = []
        for _ in range(5):
            with browser.new_page() as page:
                visits.append(visit(page, path))
                ops = page.evaluate("JSON.parse(byId('data').textContent).ops.length - 1")
    medians = {name: statistics.median(each[name] for each in visits) for name in visits[0]}
    load = f"load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores"
    print(f"{ops} ops, median of {len(visits)}, {load}")
    for name, seconds in medians.items():
        print(f"{name}: {seconds:.2f} s")
    return int(ops < TARGET_OPS or medians["open"] >= TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
