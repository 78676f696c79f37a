"""Measures Lowtide with torch.compile, beside the compiler's own ways to save memory.

Every block is compiled by itself, for Lowtide and for its peers alike. The parts:

    peers       Lowtide at the peak of each peer
    half        Lowtide at half of eager's peak
    whole       the same, with the whole model in one torch.compile
    gradients   errors against float32, at a quarter of the batch and without dropout
    startup     the time that the first steps add, with empty caches and with a saved plan

Each case is a process. They compile side by side and take turns on the device, and the others are
paused while one is measured. A model may name parts of its own, as in gpt2:peers,half.
"""

import argparse
import collections
import contextlib
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import lowtide
from bench.measure import GIB, Result, Results, Workload
from bench.turns import Job, Turn, run_jobs
from bench.workloads import Example, find

MODELS = ["gpt2", "bert", "llama", "resnet50"]
SIZE = "full"
PARTS = ["peers", "half", "whole", "gradients", "startup"]
PEERS = {"budget 0.5": 0.5, "budget 0.2": 0.2, "checkpoint": None}
# Lowtide measures two steps, compiles, measures two more, and times two.
LOWTIDE_FIRST_STEPS = 6
SAMPLES_PER_PARAMETER = 4096


@dataclass(frozen=True)
class Case:
    label: str
    compiles: str | None = "blocks"  # Or "whole".
    peer: str | None = None
    # Lowtide's budget is a share of another case's peak.
    budget_from: str | None = None
    share: float = 1
    plan_from: str | None = None
    after: str | None = None  # Whose cache entries it can use.
    cache: str = "shared"


def cases_of(part: str) -> list[Case]:
    eager, plain = Case("eager", compiles=None), Case("compile")
    half = Case("lowtide at half", budget_from="eager", share=0.5)
    cold = replace(half, label="cold lowtide", cache="lowtide")
    return {
        "peers": [
            plain,
            *(Case(peer, peer=peer) for peer in PEERS),
            *(Case(f"lowtide at {peer}", budget_from=peer) for peer in PEERS),
        ],
        "half": [eager, plain, half],
        "whole": [eager, replace(half, label="lowtide whole", compiles="whole")],
        "gradients": [Case("gradients")],
        "startup": [
            eager,
            Case("cold compile", cache="compile"),
            cold,
            Case("warm compile", after="cold compile", cache="compile"),
            Case("warm plan", plan_from=cold.label, cache="lowtide"),
            Case("warm plan again", plan_from=cold.label, after="warm plan", cache="lowtide"),
            Case("cold plan", plan_from=cold.label, cache="plan"),
        ],
    }[part]


def checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def compile_model(work: Workload, case: Case) -> None:
    # ResNet has eight kinds of block.
    torch._dynamo.config.recompile_limit = 64
    # So that backward is not compiled with all the activations on the device.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    if share := PEERS.get(case.peer or ""):
        torch._functorch.config.activation_memory_budget = share
    if case.compiles == "whole":
        work.model = torch.compile(work.model, dynamic=False)  # type: ignore[assignment]
    for block in work.blocks() if case.compiles == "blocks" else []:
        if case.peer == "checkpoint":
            vars(block)["forward"] = partial(
                torch.compile(checkpointed, dynamic=False), block.forward
            )
        else:
            block.compile(dynamic=False)


def distance(gradients: Tensor, reference: Tensor) -> float:
    return float((gradients.double() - reference).norm() / reference.double().norm())


def stem(folder: Path, model: str, label: str | None) -> str:
    return str(folder / f"{model}-{label}".replace(" ", "-"))


def measure(example: Example, case: Case, name: Callable[[str | None], str], turn: Turn) -> Result:
    work = Workload(example, turn.device)
    compile_model(work, case)
    tide = None
    if case.budget_from:
        peak_bytes = json.loads(Path(name(case.budget_from) + ".json").read_text())["peak_bytes"]
        tide = lowtide.limit(work.model, int(case.share * peak_bytes))
    elif case.plan_from:
        tide = lowtide.limit(work.model, plan=name(case.plan_from) + ".plan")
    work.take_peak()

    first_steps = LOWTIDE_FIRST_STEPS if case.budget_from else 2
    start = turn.clock()
    if case.compiles and not tide and case.cache == "shared":
        # Compiles with nothing saved, which leaves the device to the others meanwhile.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
            work.loss()

    def step() -> int:
        work.seconds(work.step)
        return work.take_peak() or (tide.peak_bytes if tide else 0)

    first_peaks = [step()]
    with turn.alone():  # Lowtide plans by what it measures from the second step on.
        first_peaks += [step() for _ in range(first_steps - 1)]
    first_seconds = turn.clock() - start
    with turn.alone():
        sample = work.measure(warmup=3, steps=15) if case.cache == "shared" else work.measure(0)
    result: Result = {
        "seconds": sample.seconds,
        "peak_bytes": sample.peak_bytes,
        "startup_seconds": first_seconds - first_steps * sample.seconds,
    }
    if tide and tide.plan:
        tide.plan.save(name(case.label) + ".plan")
        if tide.profile:
            tide.profile.save(name(case.label) + ".profile")
        result["peak_of_budget"] = sample.peak_bytes / tide.plan.budget_bytes
        result["first_peaks_of_budget"] = [
            round(p / tide.plan.budget_bytes, 3) for p in first_peaks
        ]
        result["inside_budget"] = max(*first_peaks, sample.peak_bytes) <= tide.plan.budget_bytes
        result["predicted_time_ratio"] = tide.plan.step_seconds / sample.seconds

    if case.compiles != "whole" and case.cache == "shared":
        torch.save(work.gradients(SAMPLES_PER_PARAMETER), name(case.label) + ".pt")
    return result


def add_distances(results: Results, folder: Path) -> None:
    """Of each case's gradients from plain compile's.

    One seed gives Lowtide the same dropout masks, unless a recomputed mask is not forward's. For a
    model without dropout, eager's distance shows how far rounding alone carries.
    """
    sampled: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for row in results.rows:
        if (path := Path(stem(folder, row["model"], row["label"]) + ".pt")).exists():
            sampled[row["model"]][row["label"]] = torch.load(path)
            path.unlink()
    for model, cases in sampled.items():
        if (reference := cases.pop("compile", None)) is not None:
            distances = {label: distance(each, reference) for label, each in cases.items()}
            results.add(model, "distance from compile", distances)


def shrunk(example: Example, times: int) -> Example:
    batch = max(example.input.shape[0] // times, 2)
    target = example.target and example.target.with_batch(batch)
    return replace(example, input=example.input.with_batch(batch), target=target)


def measure_gradients(example: Example, turn: Turn) -> Result:
    example = shrunk(example, 4)

    def build(exact: bool) -> Workload:
        work = Workload(replace(example, autocast=example.autocast and not exact), turn.device)
        for module in work.model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0
            if hasattr(module, "attention_dropout"):
                vars(module)["attention_dropout"] = 0.0
            if hasattr(module, "bn3"):  # Or a rounding error grows to the size of the gradient.
                nn.init.constant_(module.get_parameter("bn3.weight"), 0.05)
        if exact:
            work.model.float()
        return work

    torch.backends.cudnn.allow_tf32 = False
    reference = build(exact=True).gradients(SAMPLES_PER_PARAMETER)
    work = build(exact=False)
    compile_model(work, Case("compile"))
    result: Result = {"compile_error": distance(work.gradients(SAMPLES_PER_PARAMETER), reference)}
    tide = lowtide.limit(work.model, "70%", host_limit=0)  # So that partitions must do it.
    for _ in range(LOWTIDE_FIRST_STEPS):
        work.step()
    chosen = lowtide._core.partitions_of(tide.plan) if tide.plan else []
    result["repartitioned_calls"] = sum(len(each.calls) for each in chosen if each.saved)
    return result | {"lowtide_error": distance(work.gradients(SAMPLES_PER_PARAMETER), reference)}


def summarize(rows: list[Result]) -> None:
    """Each ratio for each model that has both cases, and their geometric mean."""
    found = {(row["model"], row["label"]): row for row in rows if "error" not in row}
    ratios = [
        *((f"lowtide at {peer}", peer, "seconds") for peer in PEERS),
        *((label, "eager", "seconds") for label in ("compile", "lowtide at half", "lowtide whole")),
        ("cold lowtide", "cold compile", "startup_seconds"),
        ("cold plan", "cold compile", "startup_seconds"),
        ("warm plan", "cold compile", "startup_seconds"),
        ("warm plan", "warm compile", "startup_seconds"),
        ("warm plan again", "warm compile", "startup_seconds"),
    ]
    for ours, theirs, key in ratios:
        each = {
            model: row[key] / found[model, theirs][key]
            for (model, label), row in found.items()
            if label == ours and (model, theirs) in found
        }
        with contextlib.suppress(statistics.StatisticsError):
            mean = statistics.geometric_mean(each.values())
            shown = "  ".join(f"{model} {ratio:.3f}" for model, ratio in each.items())
            print(f"{key}, {ours} / {theirs}: {shown}  mean {mean:.3f}")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shrink", type=int, default=1, help="divides the batch")
    parser.add_argument("--jobs", type=int, default=max(3 * (os.cpu_count() or 1) // 4, 1))
    parser.add_argument("--seconds", type=float, default=3600, help="the time limit")
    parser.add_argument("--cache", type=Path, help="keeps the shared compiler cache between runs")


def run(args: argparse.Namespace) -> None:
    folder = args.output / "compiled"
    folder.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        jobs: dict[tuple[str, str], Job] = {}
        for model, _, parts in (each.partition(":") for each in args.models):
            example = shrunk(find(model, args.size), args.shrink)
            name = partial(stem, folder, model)
            with torch.device("meta"):
                example.builder()  # Imports its library, once for all the processes.
            chosen = parts.split(",") if parts else args.parts
            for case in (case for part in chosen for case in cases_of(part)):
                needs = filter(None, (case.budget_from, case.plan_from, case.after))
                cache = Path(scratch) / (f"{model}-{case.cache}" * (case.cache != "shared"))
                work: Callable[[Turn], Result] = partial(measure, example, case, name)
                jobs[model, case.label] = Job(
                    (model, case.label),
                    partial(measure_gradients, example) if case.label == "gradients" else work,
                    Path(name(case.label) + ".json"),
                    [(model, label) for label in needs],
                    args.cache if args.cache and case.cache == "shared" else cache,
                )
        # Only a process that has not used CUDA can fork, so this one learns the card's name late.
        results = Results(args, device=args.device)
        for (model, label), result in run_jobs(
            [*jobs.values()], args.device, args.jobs, args.seconds
        ):
            results.device = result.pop("device", results.device)
            if "peak_bytes" in result:
                result["peak_gib"] = result["peak_bytes"] / GIB
            results.add(model, label, result)
    add_distances(results, folder)
    print(results.device)
    summarize(results.rows)
