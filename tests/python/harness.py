"""Runs a scenario in plain PyTorch and under Lowtide from one seed, and compares the two.

A scenario is a function of a `Run`. It trains as a user would, with `run.limit(model)` or
`run.budget()` in place of Lowtide's calls, and calls `run.end_step` after each step.
"""

import contextlib
import ctypes
import functools
import gc
import hashlib
import inspect
import json
import random
import sys
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch

import lowtide
from device import ON_GPU, Counter, Lap

# `half` allows half of the activation memory. The others cannot be met, so all that can be evicted
# is: by any means, or by recomputation alone.
MODES = ("half", "tiny", "tiny_no_host")


@functools.cache
def freeze_imports(module_count):
    """Takes the libraries imported so far out of later collections, which they slow fiftyfold."""
    gc.freeze()


def fingerprint(value):
    """Equal for equal bits. It holds no tensor, which would count against the next run's budget."""
    if not isinstance(value, torch.Tensor):
        return value
    tensor = value.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    tensor = tensor.cpu().to_dense().resolve_conj().contiguous()
    # Not through numpy(), which would mark the storage as one that cannot be resized.
    digest = hashlib.sha1(ctypes.string_at(tensor.data_ptr(), tensor.nbytes)).hexdigest()
    return f"{tensor.dtype}{list(tensor.shape)} {digest[:16]}"


@dataclass
class Result:
    values: list = field(default_factory=list)  # (name, fingerprint), in order.
    steps: list[Lap] = field(default_factory=list)
    gradient_bytes: int = 0
    warnings: list = field(default_factory=list)  # (category, text)
    limiters: int = 0

    @property
    def peak(self):
        return max(step.peak for step in self.steps)

    @property
    def activation_bytes(self):
        """The peak, less what lasts from step to step: weights, optimizer state and inputs."""
        return self.peak - (min(step.end for step in self.steps[1:]) - self.gradient_bytes)

    @property
    def half(self):
        return self.peak - self.activation_bytes // 2

    def said(self, category):
        return [text for kind, text in self.warnings if issubclass(kind, category)]


class Run:
    """One run of a scenario: under `budget`, or in plain PyTorch if that is None."""

    def __init__(self, counter, budget, options):
        self.limited = budget is not None
        self.tide = None
        self.result = Result()
        self.cleanup = contextlib.ExitStack()
        self._counter = counter
        self._budget = budget + counter.start_bytes if isinstance(budget, int) else budget
        self._options = options
        self.steps = 0

    def limit(self, model, **options):
        self._start()
        if self.limited:
            self.tide = lowtide.limit(model, self._budget, **self._options, **options)
            self.cleanup.callback(self.tide.remove)
        return model

    def budget(self, **options):
        self._start()
        if not self.limited:
            return contextlib.nullcontext()
        self.tide = lowtide.Budget(self._budget, **self._options, **options)
        return self.tide

    def _start(self):
        if not self.result.limiters:
            self._counter.lap()  # What came before is set-up, not a step.
        self.result.limiters += 1

    def saved_profile(self):
        with tempfile.NamedTemporaryFile(suffix=".json") as file:
            self.tide.profile.save(file.name)
            return json.loads(Path(file.name).read_text())

    def record(self, **values):
        """Notes tensors or plain values that must be the same in both runs."""
        for name, value in values.items():
            self.result.values.append((f"step {self.steps} {name}", fingerprint(value)))

    def record_model(self, model):
        for name, parameter in model.named_parameters():
            self.record(**{f"{name}.grad": parameter.grad, name: parameter})
        self.record(**dict(model.named_buffers()))

    def end_step(self, *models, **values):
        """Notes the step's memory, `values`, the models' tensors and the random state."""
        self._counter.lap()
        self.record(**values)
        for model in models:
            self.record_model(model)
        gradients = [p.grad for m in models for p in m.parameters() if p.grad is not None]
        dense = sum(g.nbytes for g in gradients if type(g) is torch.Tensor and not g.is_sparse)
        self.result.gradient_bytes = max(self.result.gradient_bytes, dense)
        self.record(cpu_random_state=torch.get_rng_state())
        if ON_GPU:
            self.record(gpu_random_state=torch.cuda.get_rng_state())
        self.steps += 1


def execute(scenario, budget=None, **options):
    """Runs `scenario`. `options` go to Lowtide; a budget in bytes is beyond those in use."""
    # On a CPU, Lowtide counts from its first use. That must not depend on which test runs first.
    lowtide.Budget("1GiB")
    gc.collect()
    freeze_imports(len(sys.modules))
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught, Counter() as counter:
        warnings.simplefilter("always")
        run = Run(counter, budget, options)
        with run.cleanup:
            scenario(run)
    run.result.steps = counter.laps[1:]
    run.result.warnings = [(warning.category, str(warning.message)) for warning in caught]
    return run.result


def assert_same(plain, limited):
    assert plain.values, "the scenario recorded nothing"
    pairs = zip(plain.values, limited.values, strict=True)
    wrong = [(expected, actual) for expected, actual in pairs if expected != actual]
    assert not wrong, f"{len(wrong)} of {len(plain.values)} values differ, first {wrong[0]}"


def assert_within(budget, result):
    peaks = [step.peak for step in result.steps]
    assert any(peaks), "the counter saw nothing"
    shares = " ".join(f"{peak / budget:.3f}" for peak in peaks)
    assert max(peaks) <= budget, f"over the budget of {budget} bytes; step by step: {shares}"


def assert_saved_some(plain, limited):
    shares = [b.peak / a.peak for a, b in zip(plain.steps, limited.steps, strict=True)]
    assert min(shares) < 0.8, f"Lowtide saved nothing; step by step: {shares}"


def assert_nothing_left(plain, limited):
    """After each step, Lowtide holds no memory that plain PyTorch has let go of."""
    extra = [b.end - a.end for a, b in zip(plain.steps, limited.steps, strict=True)]
    assert max(extra) <= plain.activation_bytes // 100, f"extra bytes after each step: {extra}"


def check(scenario, mode, plain, *, saves=True, spills=False):
    """Compares a run in one of MODES with `plain`.

    `saves` is whether every step can reach half, and `spills` whether that takes the host's memory.
    """
    if mode == "half":
        limited = execute(scenario, plain.half)
    else:
        limited = execute(scenario, "1KiB", **({"host_limit": 0} if mode == "tiny_no_host" else {}))

    try:
        assert_same(plain, limited)
    except AssertionError:
        if ON_GPU and execute(scenario).values != plain.values:
            pytest.fail("two runs of plain PyTorch differ, so this scenario is at fault")
        raise
    if saves and mode != "tiny_no_host":
        assert_within(plain.half, limited)
    elif mode != "tiny_no_host":
        assert_saved_some(plain, limited)
    assert_nothing_left(plain, limited)

    unmet = limited.said(lowtide.BudgetWarning)
    assert len(unmet) <= limited.limiters, f"warned more than once: {unmet}"
    assert len(limited.said(lowtide.CheckpointWarning)) <= limited.limiters
    if mode != "half":
        assert unmet, "no warning that the budget cannot be met"
    elif saves and not spills:
        assert not unmet


def same_as_plain(scenario=None, *, modes=MODES, **expected):
    """Makes a test of a scenario, once for each mode. Its other parameters come from pytest."""
    if scenario is None:
        return functools.partial(same_as_plain, modes=modes, **expected)
    plain_results = {}

    @functools.wraps(scenario)
    def test(mode, **arguments):
        bound = functools.partial(scenario, **arguments)
        key = repr(arguments)
        if key not in plain_results:
            plain_results[key] = execute(bound)
        check(bound, mode, plain_results[key], **expected)

    signature = inspect.signature(scenario)
    run, *others = signature.parameters.values()
    test.__signature__ = signature.replace(parameters=[run.replace(name="mode"), *others])
    return pytest.mark.parametrize("mode", modes)(test)
