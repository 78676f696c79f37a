"""Measures the `lowtide` command on TorchScript files of ResNet-50 and BERT-large.

    python bench/torchscript.py -o build/bench                 # full size, on a GPU
    python bench/torchscript.py -o build/bench --size small    # in a minute, on a CPU

For each model it reports, against plain PyTorch in the same process:

    half      a plan for 50% of the peak: the peak, the prediction's error and the slowdown
    follow    a plan that evicts nothing: the cost of following the step
    default   TorchScript's default executor, warmed up, in Python
    bits      50% with deterministic kernels: whether the results are identical
    capped    PyTorch capped to a third of the peak: `profile --mode swap` and `train --budget auto`

Timed runs have the device to themselves. The last two are not timed, and run side by side.
Results go to MODEL-results.json in the output folder, beside the profiles and plans.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.jit._serialization import load

ROOT = Path(__file__).resolve().parents[1]
GIB = 2**30
PARTS = ["half", "follow", "default", "bits", "capped"]
Result = dict[str, Any]
Process = subprocess.Popen[str]


def start(command: list[str], environment: dict[str, str] | None = None) -> Process:
    pipe = subprocess.PIPE
    env = os.environ | (environment or {})
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, env=env)


def finish(process: Process, timeout: float) -> Result:
    """The process's JSON, with `error` added if it failed. One failure spares the other runs."""
    began = time.monotonic()
    try:
        output, errors = process.communicate("go\n", timeout)
    except subprocess.TimeoutExpired:
        process.kill()
        output, errors = "", process.communicate()[1] + f"stopped after {timeout} s"
    result: Result = json.loads(output) if output.startswith("{") else {}
    result["wall_seconds"] = time.monotonic() - began
    if process.returncode != 0:
        result["error"] = f"exit {process.returncode}: {errors.strip()[-600:]}"
    elif errors:
        result["warnings"] = errors.strip()[-600:]
    return result


def time_default_executor(name: str, size: str, device: str, path: str) -> Result:
    sys.path.insert(0, str(ROOT))
    from models.examples import EXAMPLES

    warnings.simplefilter("ignore")
    example = EXAMPLES[size][name]
    model = load(path, map_location=device)
    optimizer = torch.optim.SGD(model.parameters())
    input()  # Until here it has only loaded, beside other runs. Now the device is its own.
    batch = example.make_batch(device)
    gpu = device != "cpu"
    seconds = []
    # The executor profiles, rewrites and compiles forward and backward during its first calls.
    warmup, timed = 5, 5
    for step in range(warmup + timed):
        if gpu and step == warmup:
            torch.cuda.reset_peak_memory_stats()
        began = time.perf_counter()
        optimizer.zero_grad()
        example.loss(model, *batch).backward()
        optimizer.step()
        if gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    result: Result = {"step_seconds": statistics.median(seconds[warmup:])}
    if gpu:
        result["peak_bytes"] = torch.cuda.max_memory_allocated()
    return result


def summary(result: Result) -> str:
    words = []
    if "peak_bytes" in result:
        words.append(f"{result['peak_bytes'] / GIB:7.3f} GiB")
    if "step_seconds" in result:
        words.append(f"{result['step_seconds'] * 1000:7.1f} ms")
    if "predicted_peak_bytes" in result:
        words.append(f"{result['peak_bytes'] / result['budget_bytes']:.1%} of budget")
        words.append(
            f"predicted peak {result['predicted_peak_bytes'] / result['peak_bytes'] - 1:+.2%}"
            f" time {result['predicted_step_seconds'] / result['step_seconds'] - 1:+.1%}"
        )
    if result.get("baseline") == "unplanned":
        words.append(
            f"plain {result['baseline_peak_bytes'] / GIB:.3f} GiB"
            f" {result['baseline_step_seconds'] * 1000:.1f} ms"
            f" ({result['step_seconds'] / result['baseline_step_seconds'] - 1:+.1%})"
        )
    for key in ("swapped_bytes", "recomputed_bytes"):
        if result.get(key):
            words.append(f"{key.split('_')[0]} {result[key] / GIB:.2f}")
    words += [
        f"{key} {result[key]}"
        for key in ("unplanned_evictions", "unmatched_ops")
        if result.get(key)
    ]
    if "identical" in result:
        words.append("identical" if result["identical"] else "other bits")
    words.append(f"[{result['wall_seconds']:.0f} s]")
    return "  ".join(words) + "".join(
        f"\n    {result[key]}" for key in ("error", "warnings") if key in result
    )


@dataclass
class Benchmark:
    name: str
    args: argparse.Namespace
    model: list[str] = field(default_factory=list)  # The file and its flags.
    results: dict[str, Result] = field(default_factory=dict)

    def record(self, label: str, result: Result) -> None:
        self.results[label] = result
        Path(self.file("results")).write_text(json.dumps(self.results, indent=2) + "\n")
        print(f"{self.name:9} {label:15} {summary(result)}", flush=True)

    def lowtide(self, *words: str, environment: dict[str, str] | None = None) -> Result:
        return finish(start([self.args.command, *words, "--json"], environment), self.args.timeout)

    def file(self, kind: str) -> str:
        return str(self.args.output / f"{self.name}-{kind}.json")

    def export(self, folder: str) -> None:
        script = [sys.executable, str(ROOT / "models/examples.py"), self.name, "-o", folder]
        script += ["--size", self.args.size, "--device", self.args.device]
        self.model = shlex.split(subprocess.check_output(script, text=True))

    def profile(self) -> None:
        self.record("profile", self.lowtide("profile", *self.model, "-o", self.file("profile")))

    def peak_bytes(self) -> int:
        return int(self.results["profile"].get("peak_bytes", 0))

    def timed(self, label: str, budget: str) -> None:
        plan = self.file(f"plan-{label}")
        result = self.lowtide("plan", self.file("profile"), "--budget", budget, "-o", plan)
        if "error" not in result:
            steps = str(self.args.steps)
            result = self.lowtide(
                "train", *self.model, "--plan", plan, "--steps", steps, "--verify"
            )
        # Without deterministic kernels, two plain runs on a GPU differ too.
        if self.args.device != "cpu" and "The two runs differ" in result.get("error", ""):
            del result["error"], result["identical"]
        self.record(label, result)

    def start_default(self) -> Process:
        script = [sys.executable, __file__, self.name, "--default-executor", self.model[0]]
        script += ["--size", self.args.size, "--device", self.args.device]
        return start(script)

    def bits(self) -> None:
        flags = ["--budget", "50%", "--steps", "3", "--verify", "--deterministic"]
        self.record("bits", self.lowtide("train", *self.model, *flags))

    def capped(self, command: str) -> None:
        cap = self.peak_bytes() // 3
        # PyTorch has no cap for a CPU, so there the budget stands in for one.
        environment, budget = {}, str(cap)
        if self.args.device != "cpu":
            total = torch.cuda.get_device_properties(self.args.device).total_memory
            setting = f"per_process_memory_fraction:{cap / total:.5f}"
            environment, budget = {"PYTORCH_CUDA_ALLOC_CONF": setting}, "auto"
        flags = {
            "profile": ["--mode", "swap", "-o", self.file("profile-swap")],
            "train": ["--budget", budget, "--steps", "3"],
        }[command]
        result = self.lowtide(command, *self.model, *flags, environment=environment)
        self.record(f"capped {command}", result | {"cap_bytes": cap})


def measure(benchmarks: list[Benchmark], args: argparse.Namespace, folder: str) -> None:
    # Runs that are not timed share a GPU. On a CPU they would only slow each other down.
    with ThreadPoolExecutor(1 if args.device == "cpu" else 4) as pool:
        list(pool.map(lambda each: each.export(folder), benchmarks))
        waiting = {
            each.name: each.start_default() for each in benchmarks if "default" in args.parts
        }
        for each in benchmarks:
            each.profile()
            if "half" in args.parts:
                each.timed("half", "50%")
            if "follow" in args.parts:
                each.timed("follow", str(2 * each.peak_bytes()))
        for each in benchmarks:
            if each.name in waiting:
                each.record("default", finish(waiting[each.name], args.timeout))
        benchmarks = [each for each in benchmarks if each.peak_bytes()]
        if "bits" in args.parts:
            list(pool.map(Benchmark.bits, benchmarks))
        if "capped" in args.parts:
            # Each swapping profile pins about as much host memory as its model's peak.
            for command in ("profile", "train"):
                list(pool.map(Benchmark.capped, benchmarks, [command] * len(benchmarks)))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=["resnet50", "bert"], metavar="MODEL")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/bench"), help="a folder")
    parser.add_argument("--size", choices=["small", "full"], default="full")
    parser.add_argument("--device", help="by default cuda at full size, and otherwise cpu")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--steps", type=int, default=7, help="in a timed run; two are warm-up")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for each run")
    parser.add_argument("--command", default=os.environ.get("LOWTIDE_COMMAND", "lowtide"))
    parser.add_argument("--default-executor", metavar="FILE", help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.device = args.device or ("cuda" if args.size == "full" else "cpu")
    if args.default_executor:
        result = time_default_executor(
            args.models[0], args.size, args.device, args.default_executor
        )
        print(json.dumps(result))
        return 0

    args.output.mkdir(parents=True, exist_ok=True)
    benchmarks = [Benchmark(name, args) for name in args.models]
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        measure(benchmarks, args, folder)
    print(f"Took {time.monotonic() - began:.0f} s. Results are in {args.output}.")
    return int(any("error" in result for each in benchmarks for result in each.results.values()))


if __name__ == "__main__":
    sys.exit(main())
