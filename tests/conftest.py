"""Points the tests, and the programs that they start, at the build in $LOWTIDE_BUILD or build/."""

import os
import sys
from pathlib import Path

import torch

BUILD = Path(os.environ.get("LOWTIDE_BUILD", Path(__file__).parents[1] / "build")).resolve()

os.environ["LOWTIDE_BUILD"] = str(BUILD)
sys.path.insert(0, str(BUILD / "python"))
for name, folder in (("PATH", BUILD), ("PYTHONPATH", BUILD / "python")):
    os.environ[name] = os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))

# Whatever names no device would take the GPU.
if os.environ.get("LOWTIDE_TEST_DEVICE", "cpu") == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

# torch 2.16 still has TorchScript, but no longer these names in torch.jit.
torch.jit.script = torch.jit._script.script
torch.jit.trace = torch.jit._trace.trace
torch.jit.load = torch.jit._serialization.load
torch.jit.freeze = torch.jit._freeze.freeze
