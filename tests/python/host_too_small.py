"""Fills a capped GPU and then the host's share, and prints what the program is told."""

import json

import torch

import lowtide

MIB = 2**20

torch.cuda.set_per_process_memory_fraction(256 * MIB / torch.cuda.mem_get_info()[1])
lowtide.limit("auto", host_limit=64 * MIB)
weight = torch.zeros(1024, 1024, device="cuda", requires_grad=True)
try:
    [weight.sin() for _ in range(100)]
except torch.OutOfMemoryError as error:
    message = str(error)
print(json.dumps({"error": message, "goes_on": torch.zeros(MIB, device="cuda").is_cuda}))
