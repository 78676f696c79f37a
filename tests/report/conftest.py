"""The command, and profiles whose every figure is known."""

import json
import os
import subprocess

import pytest

MIB = 2**20


def chain_profile(modules):
    """The profile of tests/report/example.h, with a block for each of `modules`."""
    count = len(modules)
    ops, values = [None] * (2 * count), []
    for i, module in enumerate(modules):
        back = 2 * count - 1 - i
        value = {
            "name": f"{module}.weight", "dtype": "u8", "shape": [MIB], "bytes": MIB,
            "producer": None, "overwrites": None, "released": 2 * count, "freed": 2 * count,
            "unpacked": [], "saved": False, "recomputable": False, "stable": True,
            "measured_swap_seconds": 0,
        }  # fmt: skip
        output = {
            "kind": "activation", "name": "", "shape": [10 * MIB], "bytes": 10 * MIB, "producer": i,
            "released": min(i + 2, count), "freed": back + 1, "saved": True, "recomputable": True,
            "unpacked": [{"begin": back, "end": back + 1}],
        }  # fmt: skip
        values += [value | {"kind": "parameter"}, value | output]
        values += [value | {"kind": "gradient", "producer": back}]
        start = (count + 10 * i) * MIB
        ops[i] = {
            "name": "aten::mm", "phase": "forward", "module": module, "source": f"net.py:{i + 1}",
            "arguments": "u8[8]", "forward_op": None, "signature": "1",
            "inputs": [3 * i, 3 * i - 2] if i else [0], "outputs": [3 * i + 1],
            "device_seconds": 1e-3, "host_seconds": 0, "alone_seconds": 0,
            "start_bytes": start, "peak_bytes": start + 10 * MIB, "end_bytes": start + 10 * MIB,
        }  # fmt: skip
        start += (10 + count - 1 - i) * MIB
        ops[back] = ops[i] | {
            "name": "aten::mm_backward", "phase": "backward", "forward_op": i, "signature": "2",
            "inputs": [3 * i + 1], "outputs": [3 * i + 2], "device_seconds": 2e-3,
            "start_bytes": start, "peak_bytes": start + 4 * MIB, "end_bytes": start + MIB,
        }  # fmt: skip
    link = {"out_bytes_per_second": 2e10, "in_bytes_per_second": 2e10, "latency_seconds": 0}
    return {
        "format": "lowtide-profile", "format_version": 1, "torch_version": "2.11.0",
        "model": {"name": "chain", "fingerprint": "1"}, "mode": "memory", "steps": [],
        "device": {
            "type": "cuda", "name": "Test GPU", "capacity_bytes": 2**36,
            "host_limit_bytes": 2**36, "link": link,
        },
        "ops": ops, "values": values,
        "gradients": [
            {"name": f"{module}.weight", "bytes": MIB, "op": count + 1 + i}
            for i, module in enumerate(reversed(modules))
        ],
    }  # fmt: skip


@pytest.fixture
def chain(tmp_path):
    """Writes a profile of numbered blocks or of named ones, after `change` has had its way."""

    def write(modules=12, name="profile.json", change=lambda profile: None):
        if isinstance(modules, int):
            modules = [f"net.{i}" for i in range(modules)]
        profile = chain_profile(modules)
        change(profile)
        (tmp_path / name).write_text(json.dumps(profile))
        return tmp_path / name

    return write


@pytest.fixture
def run(tmp_path):
    """Runs the command; gives its output (parsed, with --json), or its error if it is to fail."""

    def run(*words, status=0):
        done = subprocess.run(
            [os.environ.get("LOWTIDE_COMMAND", "lowtide"), *map(str, words)],
            capture_output=True,
            text=True,
            timeout=300,
            cwd=tmp_path,
            env=os.environ | {"LOWTIDE_CACHE_DIR": str(tmp_path / "cache")},
        )
        assert done.returncode == status, done.stderr
        if status != 0:
            return done.stderr
        return json.loads(done.stdout) if "--json" in words else done.stdout

    return run
