"""The time that following a plan adds on the host, which a step that waits for its host pays.

    scripts/mock-gpu python -m bench host_time

Lowtide plans with the mock GPU's guessed kernel times. Kernels then take no time, so that a step
is all host, and followed steps take turns with plain ones.
"""

import argparse
import ctypes
import statistics
from collections.abc import Callable

import lowtide
from bench.measure import Result, Results, Workload
from bench.workloads import find

MODELS = ["bert", "swin", "whisper", "qwen"]
SETTLING_STEPS = 8
SHARES = [1.1, 0.9, 0.5]  # Of the plain peak.


def race(work: Workload, tide: lowtide.Limit, rounds: int) -> Result:
    def followed_step() -> object:
        work.step()
        return tide._last_step  # Asking ends the step.

    followed_step()
    pairs = [(work.plain_seconds(), work.seconds(followed_step)) for _ in range(rounds)]
    low, middle, high = statistics.quantiles(followed / plain for plain, followed in pairs)
    plain_seconds = statistics.median(plain for plain, _ in pairs)
    return {"time": middle, "quartiles": f"{low:.3f}..{high:.3f}", "plain_seconds": plain_seconds}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--shares", nargs="+", type=float, default=SHARES)


def run(args: argparse.Namespace) -> None:
    set_slowness: Callable[[ctypes.c_double], int] | None = getattr(
        ctypes.CDLL(None), "mockSetSlowness", None
    )
    if set_slowness is None:
        raise SystemExit("This needs the mock GPU. Put scripts/mock-gpu in front of the command.")

    results = Results(args)
    for name in args.models:
        work = Workload(find(name, "full"), "cuda")
        peak_bytes = work.sample().peak_bytes
        for share in args.shares:
            set_slowness(ctypes.c_double(1))
            tide = lowtide.limit(work.model, int(share * peak_bytes))
            for _ in range(SETTLING_STEPS):
                work.seconds(work.step)
            set_slowness(ctypes.c_double(0))
            results.add(name, f"{share:.0%}", race(work, tide, args.rounds))
            tide.remove()
