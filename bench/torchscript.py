"""The `lowtide` command on TorchScript files, against plain PyTorch in the same process.

half      a plan for 50% of the peak: the peak, the prediction's error and the slowdown
follow    a plan that evicts nothing: the cost of following the step
default   TorchScript's default executor, warmed up, in Python
bits      50% with deterministic kernels: whether the results are identical
capped    PyTorch capped to a third of the peak: `profile --mode swap` and `train --budget auto`
"""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.jit._serialization import load

from bench.measure import GIB, Result, Results, Training, command
from bench.workloads import Example, find

MODELS = ["resnet50", "bert"]
PARTS = ["half", "follow", "default", "bits", "capped"]
SIZE = "full"


def train(model: list[str], budget: object, *flags: str) -> Result:
    run = command("train", *model, f"--budget={budget}", "--steps=7", "--verify", *flags)
    return run | {
        "time": run["step_seconds"] / run["baseline_step_seconds"],
        "peak": run["peak_bytes"] / run["baseline_peak_bytes"],
        "predicted_time": run["predicted_step_seconds"] / run["step_seconds"],
        "predicted_peak": run["predicted_peak_bytes"] / run["peak_bytes"],
    }


def default_executor(example: Example, path: Path, device: str) -> Result:
    loaded = replace(example, builder=partial(load, str(path), map_location=device))
    # It profiles, rewrites and compiles forward and backward during its first calls.
    return vars(Training(loaded, device, torch.optim.SGD).measure(warmup=5))


def capped(model: list[str], cap_bytes: int, device: str) -> Result:
    # PyTorch has no cap for a CPU, so there the budget stands in for one.
    variables, budget = {}, str(cap_bytes)
    if device != "cpu":
        share = cap_bytes / torch.cuda.get_device_properties(device).total_memory
        variables["PYTORCH_CUDA_ALLOC_CONF"] = f"per_process_memory_fraction:{share:.5f}"
        budget = "auto"
    command("profile", *model, "--mode=swap", **variables)
    run = command("train", *model, f"--budget={budget}", "--steps=3", **variables)
    return {"cap_gib": cap_bytes / GIB, "peak_gib": run["peak_bytes"] / GIB}


def measure(part: str, example: Example, path: Path, device: str, peak_bytes: int) -> Result:
    model = [str(path), *example.flags(), f"--device={device}"]
    if part == "default":
        return default_executor(example, path, device)
    if part == "capped":
        return capped(model, peak_bytes // 3, device)
    if part == "bits":
        return {"identical": train(model, "50%", "--deterministic")["identical"]}
    row = train(model, "50%" if part == "half" else 2 * peak_bytes)
    del row["identical"]  # Without deterministic kernels, two plain runs on a GPU differ too.
    return row


def run(args: argparse.Namespace) -> bool:
    results = Results(args)
    for name in args.models:
        example = find(name, args.size)
        with tempfile.TemporaryDirectory() as folder:
            example.export(path := Path(folder, "model.pt"), args.device)
            profile = command("profile", path, *example.flags(), f"--device={args.device}")
            for part in args.parts:
                torch.cuda.empty_cache()
                results.add(
                    name, part, measure(part, example, path, args.device, profile["peak_bytes"])
                )
    return any(not row.get("identical", True) for row in results.rows)
