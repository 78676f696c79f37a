"""Jobs whose weights, optimizer state or logits do not fit a cap, against the same uncapped.

It needs an H200 and 100 GiB of RAM. A step is the job's micro-batches, clipping and fused AdamW.
Each part runs in a process of its own:

    plain      with the whole card
    lowtide    capped, with `lowtide.limit` before the model is made, and no checkpointing
    torchao    capped, with its CPUOffloadOptimizer and checkpointing; it cannot clip
    liger      capped, with Liger's loss and checkpointing
    exact      plain and lowtide with deterministic kernels, which must end with the same bits
"""

import argparse
import math
import operator
import os
import statistics
import time
import zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import torch
from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss
from torch import Tensor

import lowtide
from bench.measure import GIB, Result, Results
from bench.oversized import JOBS, Job
from bench.turns import start_method

MODELS = list(JOBS)
PARTS = ["plain", "lowtide", "torchao", "liger", "exact"]
FIRST_STEPS = 3
SETTLING_STEPS = {"plain": 1, "torchao": 1, "liger": 2, "lowtide": 5}
TIMED_STEPS = 3
EXACT_STEPS = 5


class Training:
    def __init__(self, job: Job, way: str) -> None:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        cap_bytes = job.cap_gib * GIB
        if way != "plain":
            torch.cuda.set_per_process_memory_fraction(cap_bytes / torch.cuda.mem_get_info()[1])
        self.tide = lowtide.limit(cap_bytes) if way == "lowtide" else None
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model = job.build()
            self.batches = [self.model.batch() for _ in range(job.micro_batches)]
        if way == "liger":
            self.model.loss = LigerFusedLinearCrossEntropyLoss()
        if way in ("torchao", "liger") or (way == "plain" and job.checkpoints):
            self.model.checkpoint()
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.clips = way != "torchao"
        self.optimizer: Any
        if way == "torchao":
            from torchao.optim import CPUOffloadOptimizer

            self.optimizer = CPUOffloadOptimizer(self.weights, torch.optim.AdamW, fused=True)
        else:
            self.optimizer = torch.optim.AdamW(self.weights, lr=1e-5, fused=True)

    def step(self) -> float:
        start = time.perf_counter()
        for batch in self.batches:
            (self.model(*batch) / len(self.batches)).backward()
        if self.clips:
            torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        torch.cuda.current_stream().synchronize()  # As reading the loss does.
        return time.perf_counter() - start

    def checksums(self) -> list[int]:
        """Of each trained weight, and of each tensor of the optimizer's state."""

        def on_host(tensor: Tensor) -> Any:
            return tensor.detach().cpu().view(-1).view(torch.uint8).numpy()

        state = [each for weight in self.weights for each in self.optimizer.state[weight].values()]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(zlib.crc32, map(on_host, self.weights + state)))


def measure(name: str, way: str, args: argparse.Namespace) -> Result:
    start = time.perf_counter()
    training = Training(JOBS[name], way)
    torch.cuda.synchronize()
    row: Result = {"load_seconds": time.perf_counter() - start}
    times = [training.step() for _ in range(SETTLING_STEPS[way] + TIMED_STEPS)]
    row |= {
        "seconds": statistics.median(times[-TIMED_STEPS:]),
        "steps": [round(seconds, 2) for seconds in times],
        "first_steps_seconds": sum(times[:FIRST_STEPS]),
        "peak_gib": torch.cuda.max_memory_allocated() / GIB,
        "flushes": torch.cuda.memory_stats()["num_alloc_retries"],
    }
    if not (tide := training.tide):
        return row
    assert tide.plan and tide.profile
    tide.profile.save(args.output / f"{name}.profile.json")
    last = tide._last_step
    return row | {
        "predicted_seconds": tide.plan.step_seconds,
        "out_gib": last.swapped_bytes / GIB,
        "in_gib": last.fetched_bytes / GIB,
        "recomputed_gib": last.recomputed_bytes / GIB,
        "spilled_gib": last.spilled_bytes / GIB,
        "unplanned_evictions": last.unplanned_evictions,
        "split_ops": last.split_ops,
        "host_gib": last.host_reserved_bytes / GIB,
        "host_of_paged": last.host_reserved_bytes / max(last.host_bytes, 1),
    }


def checksums(name: str, way: str) -> list[int]:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    training = Training(JOBS[name], way)
    for _ in range(EXACT_STEPS):
        training.step()
    if not 0 < training.optimizer.state[training.weights[1]]["exp_avg"].abs().sum() < math.inf:
        raise RuntimeError("The run has learnt nothing, so its bits would prove nothing.")
    return training.checksums()


def run(args: argparse.Namespace) -> bool:
    if unknown := [name for name in args.models if name not in JOBS]:
        raise SystemExit(f"There is no job {unknown[0]!r}. Choose from {', '.join(JOBS)}.")
    context = start_method("cuda")

    def start_process() -> ProcessPoolExecutor:
        process = ProcessPoolExecutor(1, context)
        process.submit(int)
        return process

    processes = [start_process(), start_process()]  # They import while their turn is yet to come.

    def apart(work: Any, *arguments: Any) -> Any:
        with processes.pop(0) as process:
            result = process.submit(work, *arguments)
        processes.append(start_process())
        return result.result()

    def compare(name: str) -> Result:
        sums = [apart(checksums, name, way) for way in ("plain", "lowtide")]
        return {"tensors": len(sums[0]), "differing": sum(map(operator.ne, *sums))}

    results = Results(args, apart(torch.cuda.get_device_name))
    for name in args.models:
        plain_seconds = math.nan
        for way in args.parts:
            if way not in ("lowtide", *JOBS[name].other_ways):
                continue
            try:
                row = compare(name) if way == "exact" else apart(measure, name, way, args)
            except RuntimeError as error:
                row = {"failed": str(error)}
            if "seconds" in row:
                plain_seconds = row["seconds"] if way == "plain" else plain_seconds
                added = row["first_steps_seconds"] - FIRST_STEPS * plain_seconds
                row = {"time": row["seconds"] / plain_seconds, "added_seconds": added} | row
            results.add(name, way, row)
    return any(row.get("failed") or row.get("differing") for row in results.rows)
