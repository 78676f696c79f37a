"""What the benchmarks share: a model with its batch, timing, peaks, gradients and results.

Nothing here asks Lowtide: times come from the wall clock, and peaks from PyTorch's allocator.
"""

import argparse
import contextlib
import gc
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import lowtide
from bench.workloads import Example

GIB = 2**30
Result = dict[str, Any]

# The classes that users checkpoint or compile one by one.
_BLOCKS = {
    *("GPT2Block", "BertLayer", "LlamaDecoderLayer", "MixtralDecoderLayer", "T5Block"),
    *("WhisperEncoderLayer", "WhisperDecoderLayer", "Qwen2DecoderLayer"),
    *("Bottleneck", "SwinTransformerBlock", "UnetBasicBlock", "UnetUpBlock"),
}


@dataclass(frozen=True)
class Sample:
    seconds: float
    peak_bytes: int


def typical(samples: list[Sample]) -> Sample:
    seconds = statistics.median(sample.seconds for sample in samples)
    return Sample(seconds, max(sample.peak_bytes for sample in samples))


class Workload:
    """A step is forward, the loss and backward."""

    def __init__(self, example: Example, device: str) -> None:
        self.example, self.gpu = example, device != "cpu"
        self.empty_cache()
        self.model = example.build(device)
        self.batch = example.make_batch(device)

    def blocks(self) -> list[nn.Module]:
        """In order, and without those inside another."""

        def find(module: nn.Module) -> Iterator[nn.Module]:
            if type(module).__name__ in _BLOCKS:
                yield module
            else:
                for child in module.children():
                    yield from find(child)

        return list(dict.fromkeys(find(self.model)))

    def loss(self) -> Tensor:
        return self.example.loss(self.model, *self.batch)

    def step(self) -> None:
        self.loss().backward()
        self.model.zero_grad()

    def plain_seconds(self) -> float:
        """Of a step with no limit in force."""
        with lowtide._core.Paused():
            return self.seconds(self.step)

    def gradients(self, most: int | None = None) -> Tensor:
        """A seeded step's gradients on the host: all, or about `most` from each parameter."""
        torch.manual_seed(1)
        self.loss().backward()
        flat = [p.grad.flatten() for p in self.model.parameters() if p.grad is not None]
        self.model.zero_grad()
        return torch.cat([g[:: max(len(g) // (most or len(g)), 1)].cpu() for g in flat])

    def seconds(self, work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        if self.gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def take_peak(self) -> int:
        """A GPU's peak since the last call. A CPU has no such counter."""
        if not self.gpu:
            return 0
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak

    def sample(self) -> Sample:
        self.take_peak()
        return Sample(self.seconds(self.step), self.take_peak() or self._cpu_peak())

    def measure(self, warmup: int = 2, steps: int = 5) -> Sample:
        """The median time and the highest peak."""
        for _ in range(warmup):
            self.seconds(self.step)
        return typical([self.sample() for _ in range(steps)])

    def empty_cache(self) -> None:
        gc.collect()
        if self.gpu:
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def capped(self, cap_bytes: float) -> Iterator[None]:
        """As on a GPU of that size: PyTorch may reserve no more, fragments included."""
        self.empty_cache()
        torch.cuda.set_per_process_memory_fraction(cap_bytes / torch.cuda.mem_get_info()[1])
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    def _cpu_peak(self) -> int:
        """The model and the batch, and the most that torch's profiler sees one more step add."""
        with torch.autograd.profiler.profile(profile_memory=True) as traced:
            self.step()
        assert traced.kineto_results is not None
        events = [event for event in traced.kineto_results.events() if event.name() == "[memory]"]
        added = peak = 0
        for event in sorted(events, key=lambda event: event.start_ns()):
            added += event.nbytes()
            peak = max(peak, added)
        there = [*self.model.parameters(), *self.model.buffers(), *self.batch]
        return peak + sum(tensor.nbytes for tensor in there if tensor is not None)


class Training(Workload):
    """A step includes the optimizer."""

    def __init__(self, example: Example, device: str, optimizer: Any = torch.optim.AdamW) -> None:
        super().__init__(example, device)
        self.optimizer = optimizer(self.model.parameters(), lr=1e-5)

    def step(self) -> None:
        self.loss().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def command(*words: object, **variables: str) -> Result:
    """What `lowtide` says as JSON. It may have failed after that, as when two runs differ."""
    line = ["lowtide", *map(str, words), "--json"]
    done = subprocess.run(line, env=os.environ | variables, stdout=subprocess.PIPE, check=False)
    if not done.stdout:
        done.check_returncode()
    return dict(json.loads(done.stdout))


class Results:
    """Rows of figures, printed and saved as they come, so that a run cut short keeps them."""

    def __init__(self, args: argparse.Namespace, device: str = "") -> None:
        """A process that must not start CUDA names its `device`."""
        self.path = args.output / f"{args.name}.json"
        self.device = device or ("CPU" if args.device == "cpu" else torch.cuda.get_device_name())
        self.rows: list[Result] = []
        print(self.device, flush=True)

    def add(self, model: str, label: str, figures: Result) -> None:
        self.rows.append({"model": model, "label": label, **figures})
        saved = {"device": self.device, "torch": torch.__version__, "rows": self.rows}
        self.path.write_text(json.dumps(saved, indent=2) + "\n")
        shown = (
            f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}"
            for key, value in figures.items()
            if not isinstance(value, dict)
        )
        print(f"{model:13} {label:22}", "  ".join(shown), flush=True)
