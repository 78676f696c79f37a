"""The profiler's accuracy.

profile   the profile against the allocator's peak and an unprofiled step
slowest   the profile's ten slowest ops against torch.profiler
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import lowtide
from bench.measure import GIB, Result, Results, Workload
from bench.workloads import FIVE, find

MODELS = FIVE
SIZE = "full"
# torch.profiler slows every launch after it, so its part comes last.
PARTS = ["profile", "slowest"]


def torch_profiler_seconds(work: Workload, names: set[str]) -> dict[str, list[float]]:
    """For each name, the times of the calls that Lowtide counts as ops, in order."""

    def calls(event: Any) -> Iterator[Any]:
        # Under autocast a call holds its casts, and then a call of the same name.
        outer = any(child.name == event.name for child in event.cpu_children)
        if event.name in names and not outer:
            yield event
        else:
            for child in event.cpu_children:
                yield from calls(child)

    with torch.profiler.profile() as traced:
        work.seconds(work.step)
    roots = [e for e in traced.events() if e.cpu_parent is None and e.device_type.name == "CPU"]
    seconds = defaultdict(list)
    for root in sorted(roots, key=lambda event: event.time_range.start):
        for call in calls(root):
            seconds[call.name].append(
                (call.device_time_total if work.gpu else call.cpu_time_total) / 1e6
            )
    return seconds


def check_profile(work: Workload, path: Path) -> Result:
    plain = work.measure()
    profile = lowtide.profile(work.step)
    profile.save(path)
    ops = json.loads(path.read_text())["ops"]
    return {
        "ops": len(ops),
        "plain_ms": plain.seconds * 1e3,
        "plain_gib": plain.peak_bytes / GIB,
        "peak_ratio": profile.peak_bytes / plain.peak_bytes,
        "cumulative_time_ratio": ops[-1]["cumulative_seconds"] / plain.seconds,
        "device_time_ratio": sum(op["device_seconds"] for op in ops) / plain.seconds,
        "host_time_ratio": sum(op["host_seconds"] for op in ops) / plain.seconds,
    }


def check_slowest(work: Workload, path: Path) -> Result:
    # Profiled anew, as a GPU's clock falls when it is hot.
    lowtide.profile(work.step).save(path)
    ops = json.loads(path.read_text())["ops"]
    theirs = torch_profiler_seconds(work, {op["name"] for op in ops})

    # As in the profile's own table, calls with the same arguments are one row.
    rows: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for op in ops:
        row = rows[f"{op['phase']} {op['name']}({op['arguments']})"]
        row[0] += op["device_seconds"]
        row[1] += theirs[op["name"]].pop(0) if theirs[op["name"]] else 0.0
    slowest = sorted(rows.items(), key=lambda item: -item[1][0])[:10]
    errors = {name: ours / max(other, 1e-9) - 1 for name, (ours, other) in slowest}
    return {"worst_of_ten_slowest": max(errors.values(), key=abs), "ten_slowest": errors}


def run(args: argparse.Namespace) -> None:
    results = Results(args)
    checks = {"profile": check_profile, "slowest": check_slowest}
    for part in sorted(args.parts, key=PARTS.index):
        for name in args.models:
            work = Workload(find(name, args.size), args.device)
            results.add(name, part, checks[part](work, args.output / f"{name}-{part}.json"))
            del work
