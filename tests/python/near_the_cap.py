"""Trains with PyTorch capped just above the budget, and prints what the allocator did in each step.

It is a process of its own, as the allocator's settings are the process's.
"""

import json

import torch
from torch import nn

import lowtide

ROWS, WIDTH, CLASSES = 32768, 512, 8192


def block():
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())


def step():
    """Like a language model's, its largest tensors come when the others have left gaps."""
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    model(torch.randn(ROWS, WIDTH, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    stats = torch.cuda.memory_stats()
    return {
        "peak": stats["allocated_bytes.all.peak"],
        "reserved": stats["reserved_bytes.all.peak"],
        "flushes": stats["num_alloc_retries"],
    }


head = [nn.Linear(WIDTH, CLASSES), nn.LogSoftmax(-1)]
model = nn.Sequential(*(block() for _ in range(48)), *head).cuda()
optimizer = torch.optim.AdamW(model.parameters())
budget = int(0.7 * step()["peak"])
torch.cuda.empty_cache()
torch.cuda.set_per_process_memory_fraction(1.03 * budget / torch.cuda.mem_get_info()[1])
lowtide.limit(model, budget, host_limit=0)
steps = [step() for _ in range(12)]
settings = torch.cuda.memory._snapshot()["allocator_settings"]
print(json.dumps({"budget": budget, "steps": steps, "settings": settings}))
