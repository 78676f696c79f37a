"""Times `lowtide profile --ops-alone` with a cold cache and with a warm one.

It fails unless the warm cache makes timing the ops 5 times faster for all models.
"""

import argparse
import tempfile
from pathlib import Path

from bench.measure import Results, command
from bench.workloads import find

MODELS = ["resnet50", "swin", "bert", "gpt2", "llama", "lstm"]
SIZE = "small"
TARGET_SPEEDUP = 5


def run(args: argparse.Namespace) -> bool:
    results = Results(args)
    for name in args.models:
        example = find(name, args.size)
        with tempfile.TemporaryDirectory() as folder:
            example.export(path := Path(folder, "model.pt"), args.device)
            words = ["profile", path, *example.flags(), f"--device={args.device}", "--ops-alone"]
            cold, warm = (command(*words, LOWTIDE_CACHE_DIR=folder)["ops_alone"] for _ in range(2))
        speedup = cold["seconds"] / warm["seconds"]
        results.add(name, "cold", cold | {"warm_seconds": warm["seconds"], "speedup": speedup})
    return any(row["speedup"] < TARGET_SPEEDUP for row in results.rows)
