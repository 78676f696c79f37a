"""Trains a model that is compiled whole, and prints each step's peak as a share of the budget.

It is a process of its own, as kernels are tuned only while the compiler's caches lack them.
"""

import json

import torch
from torch import nn

import lowtide

ROWS, WIDTH, BUDGET = 16384, 64, 250 * 2**20


def block():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())


def step():
    torch.cuda.reset_peak_memory_stats()
    model(torch.randn(ROWS, WIDTH, device="cuda")).sum().backward()
    model.zero_grad()
    return torch.cuda.max_memory_allocated() / BUDGET


torch._inductor.config.compile_threads = 1
model = torch.compile(nn.Sequential(*(block() for _ in range(24))).cuda())
lowtide.limit(model, BUDGET)
print(json.dumps([step() for _ in range(5)]))
