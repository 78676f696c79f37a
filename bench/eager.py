"""Measures the Python package on the example models, beside plain PyTorch in the same process.

    python bench/eager.py -o build/bench                    # full size, on a GPU
    python bench/eager.py -o build/bench --size small       # on a CPU, which has no peak counter

A step is forward, the loss and backward. The parts:

    profile   the profile against the allocator's peak and an unprofiled step
    limit     `limit` at shares of the plain peak: start-up, step time, peak and predictions
    capped    BERT with AdamW at three times its batch, in 24 GiB with 16 GiB to swap to
    slowest   the profile's ten slowest ops against torch.profiler
"""

import argparse
import gc
import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import lowtide

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models.examples import EXAMPLES, Example

GIB = 2**30
# torch.profiler slows every launch after it, so its part comes last.
PARTS = ["profile", "limit", "capped", "slowest"]
Result = dict[str, Any]


class Workload:
    def __init__(self, example: Example, device: str) -> None:
        self.example, self.gpu = example, device != "cpu"
        gc.collect()
        if self.gpu:
            torch.cuda.empty_cache()
        self.model = example.build(device)
        self.batch = example.make_batch(device)

    def step(self) -> None:
        self.example.loss(self.model, *self.batch).backward()
        self.model.zero_grad()

    def seconds(self, work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        if self.gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def take_peak(self) -> int:
        if not self.gpu:
            return 0
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak

    def measure(self, warmup: int = 2, steps: int = 5) -> tuple[float, int]:
        for _ in range(warmup):
            self.seconds(self.step)
        self.take_peak()
        return statistics.median(self.seconds(self.step) for _ in range(steps)), self.take_peak()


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
    plain_seconds, plain_peak = work.measure()
    profile = lowtide.profile(work.step)
    profile.save(path)
    ops = json.loads(path.read_text())["ops"]
    return {
        "ops": len(ops),
        "plain_ms": plain_seconds * 1e3,
        "plain_gib": plain_peak / GIB,
        "peak_ratio": profile.peak_bytes / (plain_peak or profile.peak_bytes),
        "cumulative_time_ratio": ops[-1]["cumulative_seconds"] / plain_seconds,
        "device_time_ratio": sum(op["device_seconds"] for op in ops) / plain_seconds,
        "host_time_ratio": sum(op["host_seconds"] for op in ops) / plain_seconds,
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


def check_limit(work: Workload, share: float) -> Result:
    plain_seconds, plain_peak = work.measure()
    tide = lowtide.limit(work.model, int(share * plain_peak) if work.gpu else f"{share:.0%}")
    first = work.seconds(work.step) + work.seconds(lambda: tide.plan)
    second = work.seconds(work.step) + work.seconds(lambda: tide.plan)
    for _ in range(2):
        work.seconds(work.step)
    early_peak = work.take_peak()
    seconds, peak = work.measure(warmup=1)
    plan = tide.plan
    assert plan is not None
    tide.remove()
    plain_seconds = (plain_seconds + work.measure(warmup=1)[0]) / 2
    peak = peak or tide.peak_bytes
    return {
        "time_ratio": seconds / plain_seconds,
        "predicted_time_ratio": plan.step_seconds / seconds,
        "peak_of_budget": peak / plan.budget_bytes,
        "early_peak_of_budget": early_peak / plan.budget_bytes,
        "predicted_peak_ratio": plan.peak_bytes / peak,
        "first_step_and_plan_s": first,
        "second_step_and_plan_s": second,
    }


def check_capped(example: Example, device: str) -> Result:
    assert example.target is not None
    batch = 3 * example.input.shape[0]
    larger = replace(
        example, input=example.input.with_batch(batch), target=example.target.with_batch(batch)
    )
    work = Workload(larger, device)
    torch.cuda.set_per_process_memory_fraction(24 * GIB / torch.cuda.mem_get_info()[1])
    work.take_peak()
    optimizer = torch.optim.AdamW(work.model.parameters())
    tide = lowtide.limit(work.model, "auto", host_limit="16GiB", strict=True)

    def step() -> None:
        larger.loss(work.model, *work.batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    seconds = [round(work.seconds(step), 2) for _ in range(6)]
    assert tide.profile is not None
    tide.remove()
    torch.cuda.set_per_process_memory_fraction(1.0)
    return {
        "step_seconds": str(seconds),
        "unplanned_gib": tide.profile.peak_bytes / GIB,
        "reserved_gib": torch.cuda.max_memory_reserved() / GIB,
        "peak_gib": work.take_peak() / GIB,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=["gpt2", "bert", "llama", "resnet50", "swin"])
    parser.add_argument("-o", "--output", type=Path, default=Path("build/bench"), help="a folder")
    parser.add_argument("--size", choices=list(EXAMPLES), default="full")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--shares", nargs="+", type=float, default=[0.5, 0.9])
    args = parser.parse_args()
    device = "cuda" if args.size == "full" else "cpu"
    args.output.mkdir(parents=True, exist_ok=True)
    results: Result = {"device": torch.cuda.get_device_name() if device == "cuda" else "cpu"}
    print(results["device"])

    def record(label: str, result: Result) -> None:
        results[label] = result
        (args.output / "eager.json").write_text(json.dumps(results, indent=2) + "\n")
        shown = (
            f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}"
            for key, value in result.items()
            if not isinstance(value, dict)
        )
        print(f"{label:18}", "  ".join(shown), flush=True)

    def run(name: str, part: str) -> None:
        example, path = EXAMPLES[args.size][name], args.output / f"{name}-{part}.json"
        if part == "capped":
            if name == "bert" and device == "cuda":
                record("bert capped", check_capped(example, device))
            return
        work = Workload(example, device)
        if part == "limit":
            for share in args.shares:
                record(f"{name} {share:.0%}", check_limit(work, share))
        else:
            record(
                f"{name} {part}",
                (check_profile if part == "profile" else check_slowest)(work, path),
            )

    for part in sorted(args.parts, key=PARTS.index):
        for name in args.models:
            run(name, part)


if __name__ == "__main__":
    main()
