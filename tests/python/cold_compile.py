"""Trains a compiled model, and prints each step's share of the budget, and if any was measured.

    cold_compile.py whole|blocks PLAN

It follows PLAN if that exists, and writes it otherwise. It is a process of its own, as kernels are
tuned only while the compiler's caches lack them.
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn

import lowtide

ROWS, WIDTH, BUDGET = 16384, 64, 250 * 2**20


def block(width=WIDTH):
    return nn.Sequential(nn.Linear(WIDTH, width), nn.GELU(), nn.Linear(width, WIDTH), nn.GELU())


def whole():
    return torch.compile(nn.Sequential(*(block() for _ in range(12))))


def blocks():
    """The last one is a region that runs only once in a step."""
    layers = [*(block() for _ in range(11)), block(2 * WIDTH)]
    return nn.Sequential(
        nn.Linear(WIDTH, WIDTH), *(torch.compile(b, dynamic=False) for b in layers)
    )


def step():
    torch.cuda.reset_peak_memory_stats()
    model(torch.randn(ROWS, WIDTH, device="cuda")).sum().backward()
    model.zero_grad()
    return torch.cuda.max_memory_allocated() / BUDGET


torch._inductor.config.compile_threads = 1
model, plan = {"whole": whole, "blocks": blocks}[sys.argv[1]]().cuda(), Path(sys.argv[2])
tide = lowtide.limit(model, BUDGET, plan=plan if plan.exists() else None, partition=True)
shares = [step() for _ in range(6)]
tide.plan.save(plan)
print(json.dumps({"shares": shares, "measured": tide.profile is not None}))
