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


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_every_rank_matches_plain_pytorch_and_no_collective_is_rerun(engine):
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    ranks = [f"--nproc-per-node={1 if ON_GPU else 2}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    subprocess.run(
        [*torchrun, *ranks, *address, Path(__file__).with_name("ranks.py"), engine],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        check=True,
    )
