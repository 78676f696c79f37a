"""Lowtide's benchmarks. `python -m bench NAME --help` describes one.

Each prints rows of figures, and saves them as NAME.json in the output folder.
"""

import argparse
import importlib
import os
import sys
from pathlib import Path

os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # Or asking for a GPU starts CUDA.

BENCHMARKS = {
    "paging": "jobs whose weights, optimizer state or logits do not fit",
    "curves": "step time against peak memory, beside checkpointing and save_on_cpu",
    "compiled": "the same with torch.compile",
    "torchscript": "the command, on TorchScript files",
    "host_time": "what following a step costs the host, on the mock GPU",
    "profiler": "the profile against the allocator and torch.profiler",
    "advice": "advised batch sizes against real steps",
    "predict": "predicted profiles against measured ones",
    "op_latency": "times of random ops, as a data set for `lowtide cost`",
    "ops_alone": "what the op cache saves",
    "page": "the speed of the report page",
}


def parse() -> argparse.Namespace:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("python -m bench", description=__doc__, formatter_class=raw)
    commands = parser.add_subparsers(dest="name", metavar="NAME", required=True)
    for name, summary in BENCHMARKS.items():
        command = commands.add_parser(name, help=summary, formatter_class=raw)
        if sys.argv[1:2] != [name]:
            continue  # Each imports libraries of its own, which takes seconds.
        module = importlib.import_module(f"bench.{name}")
        command.description = module.__doc__
        command.set_defaults(run=module.run)
        command.add_argument("-o", "--output", type=Path, default=Path("build/bench"))
        if models := getattr(module, "MODELS", None):
            command.add_argument("models", nargs="*", default=models, help=" ".join(models))
        if parts := getattr(module, "PARTS", None):
            command.add_argument("--parts", nargs="+", choices=parts, default=parts)
        if size := getattr(module, "SIZE", None):
            command.add_argument(
                "--size", choices=["full", "small"], default=size, help="small runs on the CPU"
            )
        if hasattr(module, "add_flags"):
            module.add_flags(command)
    return parser.parse_args()


if __name__ == "__main__":
    args = parse()
    args.device = "cpu" if vars(args).get("size") == "small" else "cuda"
    args.output.mkdir(parents=True, exist_ok=True)
    sys.exit(args.run(args))
