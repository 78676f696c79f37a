"""Checks `lowtide.advise` against real steps of the example models.

A step is forward, the loss, backward and AdamW. The advice comes from batches of 4, 8 and 12.

    at 96        the predicted peak and throughput over the measured ones
    largest      whether the largest batch that it names for plain PyTorch runs
    10% larger   whether that one does
    sweep        plain PyTorch and `limit` at other batch sizes, and the advised setting among them
"""

import argparse
import contextlib
import math
import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

import lowtide
from bench.measure import GIB, Result, Results, Sample, Training
from bench.workloads import find

MODELS = ["bert", "gpt2", "swin"]
SIZE = "full"
FAR_BATCH = 96
HOST_LIMIT = "16GiB"
CPU_BUDGET = "48MiB"
# Of the largest plain batch. The sweep goes a little past it, as more may fit than is promised.
PLAIN_SHARES = [0.25, 0.5, 0.75, 1.04]
LIMIT_SHARE = 1.2
# Of the advised batch, if it needs a plan.
NEARBY_SHARES = [0.7, 1.4]


class Resizable(Training):
    def at(self, batch: int) -> Callable[[], None]:
        example, device = self.example, "cuda" if self.gpu else "cpu"
        self.optimizer.zero_grad()
        self.batch = (
            example.input.with_batch(batch).make(device),
            example.target.with_batch(batch).make(device) if example.target else None,
        )
        return self.step

    def attempt(self, batch: int, warmup: int = 1, steps: int = 3) -> Sample | None:
        """None if the device runs out of memory."""
        self.at(batch)
        self.empty_cache()
        try:
            for _ in range(warmup):
                self.seconds(self.step)
            self.take_peak()
            seconds = statistics.median(self.seconds(self.step) for _ in range(steps))
            return Sample(seconds, self.take_peak())
        except torch.OutOfMemoryError:
            return None

    def attempt_limited(self, batch: int, budget: int, method: str) -> Sample | None:
        host_limit = 0 if method == "recompute" else HOST_LIMIT
        tide = lowtide.limit(self.model, budget, host_limit=host_limit)
        try:
            return self.attempt(batch, warmup=4)
        finally:
            tide.remove()


def compare(estimate: lowtide.Estimate, sample: Sample | None) -> Result:
    if sample is None:
        return {"batch": estimate.batch, "runs": False}
    return {
        "batch": estimate.batch,
        "runs": True,
        "throughput": estimate.batch / sample.seconds,
        "peak_gib": sample.peak_bytes / GIB,
        "predicted_peak_ratio": estimate.peak_bytes / (sample.peak_bytes or math.nan),
        "predicted_throughput_ratio": sample.seconds / estimate.step_seconds,
    }


def check(work: Resizable, path: Path, add: Callable[[str, Result], None]) -> None:
    start = time.perf_counter()
    advice = lowtide.advise(
        work.at, budget="auto" if work.gpu else CPU_BUDGET, host_limit=HOST_LIMIT
    )
    advice.save(path)
    largest = advice.largest_batch()
    seconds = time.perf_counter() - start
    add("advice", {"method": advice.best_method, "batch": advice.best_batch, "seconds": seconds})

    throughputs: dict[tuple[str, int], float] = {}

    def run(label: str, method: str, batch: int, steps: int = 3) -> None:
        if method == "none":
            sample = work.attempt(batch, steps=steps)
        else:
            sample = work.attempt_limited(batch, advice.budget_bytes, method)
        throughputs[method, batch] = batch / sample.seconds if sample else 0
        add(label, compare(advice.predict(batch, method), sample))

    if largest >= FAR_BATCH:
        run(f"at {FAR_BATCH}", "none", FAR_BATCH, steps=7)
    run("largest", "none", largest)
    run("10% larger", "none", math.ceil(1.1 * largest))
    advised = advice.best_method, advice.best_batch
    if advised not in throughputs:
        run("advised", *advised)
    for share in PLAIN_SHARES:
        run("sweep none", "none", max(round(share * largest), 1))
    run("sweep both", "both", math.ceil(LIMIT_SHARE * largest))
    for share in NEARBY_SHARES if advice.best_method != "none" else []:
        run("sweep both", "both", round(share * advice.best_batch))
    best = max(throughputs, key=throughputs.__getitem__)
    share = throughputs[advised] / throughputs[best]
    add("sweep", {"best_method": best[0], "best_batch": best[1], "advised_over_best": share})


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--caps", nargs="+", type=float, default=[0], help="in GiB; 0 is the whole device"
    )
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no model after this")


def run(args: argparse.Namespace) -> None:
    results, device = Results(args), args.device
    end = time.monotonic() + args.seconds

    def check_model(name: str, cap: float) -> None:
        example = find(name, args.size)
        if name == "gpt2" and device == "cuda":
            # 96 sequences of 1,024 tokens would take 250 GiB.
            example = replace(example, input=replace(example.input, shape=(12, 256)))
        work = Resizable(example, device)
        with work.capped(cap * GIB) if cap else contextlib.nullcontext():
            check(
                work,
                args.output / f"advice-{name}-{cap:g}.json",
                lambda label, figures: results.add(name, label, {"cap_gib": cap, **figures}),
            )

    for cap in args.caps:
        for name in args.models:
            try:
                if time.monotonic() < end:
                    check_model(name, cap)
            except Exception:
                traceback.print_exc()
