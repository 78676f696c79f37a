"""Makes ever larger tensors on a small host, as smaller ones move into the room of the last."""

import ctypes
import json

import torch

import lowtide

MIB = 2**20

ctypes.CDLL(None).mockSetHostBytes(ctypes.c_int64(2688 * MIB))
torch.cuda.set_per_process_memory_fraction(128 * MIB / torch.cuda.mem_get_info()[1])
lowtide.limit("auto")
made_mib, kept = [], []
operand = torch.ones(256 * MIB, dtype=torch.uint8, device="cuda")
for times in (4, 5, 6):
    made_mib.append(operand.repeat(times).nbytes // MIB)
    small = [torch.full((4 * MIB,), float(times), device="cuda") for _ in range(16)]
    kept += small[::4]
    del small
    operand = operand + 1
print(json.dumps({"made_mib": made_mib}))
