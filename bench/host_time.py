"""The time that following a plan adds on the host, which a step that waits for its host pays.

    scripts/mock-gpu python bench/host_time.py bert swin

Lowtide plans with the mock GPU's guessed kernel times. Kernels then take no time, so that a step
is all host, and followed steps take turns with plain ones.
"""

import argparse
import ctypes
import statistics
from collections.abc import Callable
from pathlib import Path

import lowtide
from measure import EXAMPLES, GIB, MODELS, Result, Results, Workload

SETTLING_STEPS = 8
# A share of the plain peak, and a host limit. Steps skim only if that has room for all they save.
SETTINGS = {"90%": (0.9, 64 * GIB), "50%": (0.5, 64 * GIB), "90%, no skimming": (0.9, 4 * GIB)}


def race(work: Workload, tide: lowtide.Limit, rounds: int) -> Result:
    def followed_step() -> object:
        work.step()
        return tide._last_step  # Asking ends the step.

    followed_step()
    pairs = [(work.seconds(work.plain_step), work.seconds(followed_step)) for _ in range(rounds)]
    low, middle, high = statistics.quantiles(followed / plain for plain, followed in pairs)
    plain_seconds = statistics.median(plain for plain, _ in pairs)
    return {"time": middle, "quartiles": f"{low:.3f}..{high:.3f}", "plain_seconds": plain_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("-o", "--output", type=Path, default=Path("build/bench"), help="a folder")
    parser.add_argument("--rounds", type=int, default=60)
    args = parser.parse_args()
    set_slowness: Callable[[ctypes.c_double], int] | None = getattr(
        ctypes.CDLL(None), "mockSetSlowness", None
    )
    if set_slowness is None:
        parser.error("this needs the mock GPU; put scripts/mock-gpu in front of the command")

    results = Results(args.output / "host_time.json", "cuda")
    for name in args.models:
        work = Workload(EXAMPLES["full"][name], "cuda")
        peak_bytes = work.sample().peak_bytes
        for label, (share, host_limit) in SETTINGS.items():
            set_slowness(ctypes.c_double(1))
            tide = lowtide.limit(work.model, int(share * peak_bytes), host_limit=host_limit)
            for _ in range(SETTLING_STEPS):
                work.seconds(work.step)
            set_slowness(ctypes.c_double(0))
            results.add(name, label, race(work, tide, args.rounds))
            tide.remove()


if __name__ == "__main__":
    main()
