"""Compares `lowtide predict` with profiles that were measured where it predicts.

    python -m bench predict --from h100/*.json --to h200/*.json

The two lists hold the same models in the same order, on another device or at another batch size;
the benchmark `profiler` saves such profiles. The baseline is "no change": the same time on
the other device, or the same time for each sample. Hosts differ between machines, so the error of
the ops' device time is shown too, with the share of each step that its host spent launching them.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from bench.measure import Results, command

Profile = dict[str, Any]
ERRORS = ["step", "step, no change", "device", "device, no change", "peak"]


def batch_of(profile: Profile) -> int:
    inputs = [value for value in profile["values"] if value["kind"] == "input" and value["shape"]]
    return int(max(inputs, key=lambda value: value["bytes"])["shape"][0])


def total(profile: Profile, field: str) -> float:
    return float(sum(op[field] for op in profile["ops"]))


def compare(source_path: Path, target_path: Path) -> dict[str, float]:
    source, target = (json.loads(path.read_text()) for path in (source_path, target_path))
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "predicted.json"
        flags = ["--device", target["device"]["name"], "--batch", str(batch_of(target))]
        command("predict", source_path, *flags, "-o", output)
        predicted = json.loads(output.read_text())
    ratio = batch_of(target) / batch_of(source)
    step, device = target["step_seconds"], total(target, "device_seconds")
    return {
        "step": predicted["step_seconds"] / step - 1,
        "step, no change": ratio * source["step_seconds"] / step - 1,
        "device": total(predicted, "device_seconds") / device - 1,
        "device, no change": ratio * total(source, "device_seconds") / device - 1,
        "peak": predicted["peak_bytes"] / target["peak_bytes"] - 1,
        "host before": total(source, "host_seconds") / source["step_seconds"],
        "host after": total(target, "host_seconds") / step,
    }


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--from", dest="sources", nargs="+", type=Path, required=True)
    parser.add_argument("--to", dest="targets", nargs="+", type=Path, required=True)


def run(args: argparse.Namespace) -> None:
    if len(args.sources) != len(args.targets):
        raise SystemExit("--from and --to take the same number of profiles.")
    results = Results(args, device="The devices of the profiles")
    for source, target in zip(args.sources, args.targets, strict=True):
        results.add(source.stem, "error", compare(source, target))
    means = {key: statistics.mean(abs(row[key]) for row in results.rows) for key in ERRORS}
    results.add("all", "mean absolute", means)
