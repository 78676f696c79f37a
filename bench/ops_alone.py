"""Times `lowtide profile --ops-alone` with a cold cache and with a warm one.

    python models/examples.py | python bench/ops_alone.py

Each line of input is a model with its flags. Exits with 1 unless the warm cache makes the per-op
benchmarking 5 times faster for all of them.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

TARGET_SPEEDUP = 5


def profile(words: list[str], cache: str) -> dict[str, Any]:
    start = time.perf_counter()
    output = subprocess.check_output(
        ["lowtide", "profile", *words, "--ops-alone", "--json"],
        env=os.environ | {"LOWTIDE_CACHE_DIR": cache},
    )
    return {**json.loads(output)["ops_alone"], "command_seconds": time.perf_counter() - start}


def main() -> int:
    speedups = []
    print("| Model | Distinct ops | Cold | Warm | Faster by | Whole command, cold and warm |")
    print("|---|---|---|---|---|---|")
    for words in filter(None, map(shlex.split, sys.stdin.readlines())):
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = profile(words, cache), profile(words, cache)
        speedups.append(cold["seconds"] / warm["seconds"])
        print(
            f"| {Path(words[0]).stem} | {cold['cache_misses']} | {cold['seconds']:.2f} s "
            f"| {warm['seconds'] * 1e3:.0f} ms | {speedups[-1]:.0f}x "
            f"| {cold['command_seconds']:.1f} s, {warm['command_seconds']:.1f} s |"
        )
    return int(min(speedups, default=0) < TARGET_SPEEDUP)


if __name__ == "__main__":
    sys.exit(main())
