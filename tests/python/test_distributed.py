"""DDP and FSDP2 under torchrun: two ranks on gloo, or on a GPU one rank on NCCL."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from device import ON_GPU


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(count):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", *address]


ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# With one rank, FSDP2 fills its weights in another way.
RUNS = [("ddp", 1), ("fsdp", 1)] if ON_GPU else [("ddp", 2), ("fsdp", 2), ("fsdp", 1)]


@pytest.mark.parametrize(("engine", "count"), RUNS)
def test_every_rank_matches_plain_pytorch_and_no_collective_is_rerun(engine, count):
    script = Path(__file__).with_name("ranks.py")
    subprocess.run([*torchrun(count), script, engine], env=os.environ | ON_LOOPBACK, check=True)
