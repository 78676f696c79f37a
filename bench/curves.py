"""Step time against peak memory: Lowtide beside PyTorch's own ways to save memory, in one run.

It also draws curves.png. More models: unet, t5, mixtral, whisper and qwen. The parts:

    shares    `limit` at shares of the plain peak
    peers     each peer, then `limit` with that peer's peak as its budget
    link      `best` and `recompute` at half the peak, with the host link slowed to 12 GiB/s
    capped    50 steps at half the peak, with PyTorch's memory capped 5% above that
    exact     all gradients at half the peak against plain PyTorch's, with deterministic kernels
"""

import argparse
import contextlib
import os
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import lowtide
from bench.curves_report import report
from bench.measure import GIB, Result, Results, Sample, Workload, typical
from bench.peers import CHECKPOINTS, PEERS
from bench.workloads import FIVE, find

MODELS = FIVE
SIZE = "full"
PARTS = ["shares", "peers", "link", "capped", "exact"]
GPU_PARTS = {"link", "capped"}
SAMPLED_GRADIENTS = 4096  # From each parameter.
SETTLING_STEPS = 5  # By then `limit` has made its last plan, and followed it once.
RACE_SECONDS = 2  # Slow steps get fewer rounds.
SLOW_LINK = 12 * GIB


class Contest:
    """One model."""

    def __init__(self, name: str, work: Workload, results: Results) -> None:
        self.name, self.work, self.results = name, work, results
        self.plain = work.measure()
        self.half = self.plain.peak_bytes // 2
        self.reference = work.gradients(SAMPLED_GRADIENTS)
        results.add(name, "plain", vars(self.plain) | {"gradient_error": self.gradient_error()})

    def gradient_error(self) -> float:
        error = (self.work.gradients(SAMPLED_GRADIENTS) - self.reference).double().norm()
        return float(error / self.reference.double().norm())

    def race(self, sample: Callable[[], Sample], rounds: int = 3) -> Result:
        """Takes turns with plain steps, as a GPU's clock drifts by more than the differences."""
        samples: list[Sample] = []
        ratios = []
        while len(samples) < rounds and sum(s.seconds for s in samples[1:]) < RACE_SECONDS:
            plain_seconds = self.work.plain_seconds()
            samples.append(sample())
            ratios.append(samples[-1].seconds / plain_seconds)
        result = typical(samples)
        peak = result.peak_bytes / self.plain.peak_bytes
        return {"time": statistics.median(ratios), "peak": peak} | vars(result)

    @contextlib.contextmanager
    def limited(self, *budget: int, **options: Any) -> Iterator[lowtide.Limit]:
        tide = lowtide.limit(self.work.model, *budget, **options)
        self.work.take_peak()
        try:
            yield tide
        finally:
            tide.remove()

    def follow(self, label: str, tide: lowtide.Limit, rounds: int = 3, **more: float) -> None:
        def sample() -> Sample:
            step = self.work.sample()
            # Asking ends the step, which would otherwise fall to the start of the next.
            return replace(step, seconds=step.seconds + self.work.seconds(lambda: tide._last_step))

        start_up = sum(self.work.seconds(self.work.step) for _ in range(SETTLING_STEPS))
        error = self.gradient_error()
        early_peak, plan = self.work.take_peak(), tide.plan
        assert plan is not None
        row = self.race(sample, rounds)
        row |= {
            "gradient_error": error,
            "peak_of_budget": max(early_peak, row["peak_bytes"]) / plan.budget_bytes,
            "predicted_peak": plan.peak_bytes / row["peak_bytes"],
            "predicted_time": plan.step_seconds / row["seconds"],
            "start_up_seconds": start_up,
        }
        self.results.add(self.name, label, row | more)

    def shares(self, shares: list[float]) -> None:
        for share in shares:
            with self.limited(int(share * self.plain.peak_bytes)) as tide:
                self.follow(f"lowtide {share:.0%}", tide, rounds=9)

    def peers(self, names: list[str]) -> None:
        def sample(name: str) -> Sample:
            with PEERS[name](self.work):
                return self.work.sample()

        for name in names:
            with PEERS[name](self.work):
                error = self.gradient_error()
            row = self.race(partial(sample, name))
            self.results.add(self.name, name, row | {"gradient_error": error})
            if row["peak"] < 1:
                with self.limited(row["peak_bytes"]) as tide:
                    self.follow(f"lowtide at {name}", tide)

    def link(self) -> None:
        host = torch.empty(2**26, dtype=torch.uint8, pin_memory=True)
        copy = partial(host.copy_, host.cuda())
        speed = host.nbytes / min(self.work.seconds(copy) for _ in range(5))
        del copy
        lowtide._core.slow_link(self.work.batch[0], speed / SLOW_LINK)
        with self.limited(self.half) as tide:
            self.follow("slow link, best", tide, full_speed_gib=speed / GIB)
        assert tide.profile is not None
        with self.limited(plan=lowtide.plan(tide.profile, self.half, strategy="recompute")) as tide:
            self.follow("slow link, recompute", tide)
        lowtide._core.slow_link(self.work.batch[0], 1)

    def capped(self) -> None:
        with self.work.capped(1.05 * self.half), self.limited(self.half):
            samples = [self.work.sample() for _ in range(50)]
        peak_bytes, settled = typical(samples).peak_bytes, typical(samples[-20:])
        row = {
            "time": settled.seconds / self.plain.seconds,
            "peak": settled.peak_bytes / self.plain.peak_bytes,
        }
        self.results.add(self.name, "capped", row | {"peak_of_budget": peak_bytes / self.half})

    def exact(self) -> None:
        torch.use_deterministic_algorithms(True, warn_only=self.name not in FIVE)
        try:
            plain = self.work.gradients()
            with self.limited(self.half):
                for _ in range(SETTLING_STEPS):
                    self.work.step()
                identical = torch.equal(self.work.gradients(), plain)
        finally:
            torch.use_deterministic_algorithms(False)
        self.results.add(self.name, "exact", {"identical": identical})


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shares", nargs="+", type=float, default=[0.9, 0.5])
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))


def run(args: argparse.Namespace) -> bool:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Hopper's default, made explicit.

    results = Results(args)
    for name in args.models:
        torch.backends.cudnn.benchmark = name == "unet"
        contest = Contest(name, Workload(find(name, args.size), args.device), results)
        peers = [peer for peer in args.peers if name in MODELS or peer in CHECKPOINTS]
        arguments = {"shares": [args.shares], "peers": [peers]}
        for part in args.parts:
            if args.device == "cpu" and part in GPU_PARTS:
                continue
            try:
                getattr(contest, part)(*arguments.get(part, []))
            except (torch.OutOfMemoryError, lowtide.BudgetError) as error:
                results.add(name, part, {"failed": str(error)})
        del contest
    return not report(results.path)
