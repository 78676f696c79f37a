"""Fixtures that drive the command in $LOWTIDE_COMMAND on the device in $LOWTIDE_TEST_DEVICE."""

import json
import os
import subprocess
import warnings

import pytest
import torch

COMMAND = os.environ.get("LOWTIDE_COMMAND", "lowtide")
DEVICE = os.environ.get("LOWTIDE_TEST_DEVICE", "cpu")


class Command:
    """Runs `lowtide`, and checks its exit status."""

    def __call__(self, *words, status=0, environment=None):
        words = [str(word) for word in words]
        if words[:1] in (["graph"], ["profile"], ["train"]) and "--device" not in words:
            words += ["--device", DEVICE]
        done = subprocess.run(
            [COMMAND, *words],
            capture_output=True,
            text=True,
            timeout=300,
            env=os.environ | (environment or {}),
        )
        assert done.returncode == status, done.stderr
        return done

    def json(self, *words, **options):
        return json.loads(self(*words, "--json", **options).stdout)

    def error(self, *words, status=2, **options):
        done = self(*words, status=status, **options)
        assert done.stdout == ""
        assert "frame #" not in done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr

    def train(self, *words, **options):
        """Trains with a budget that needs no eviction."""
        return self.json("train", *words, "--budget", "1GiB", "--deterministic", **options)


@pytest.fixture(scope="session")
def lowtide():
    return Command()


@pytest.fixture(scope="session")
def device():
    return DEVICE


@pytest.fixture
def save(tmp_path):
    """Saves a module as TorchScript: traced if there are inputs, and otherwise scripted."""

    def save(module, *inputs, name="model.pt"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if inputs:
                module = torch.jit.trace(module, inputs, check_trace=False)
            torch.jit.script(module).save(str(tmp_path / name))
        return tmp_path / name

    torch.manual_seed(0)
    return save


@pytest.fixture
def tensors(tmp_path):
    """Saves anything with torch.save."""

    def tensors(value, name="batch.pt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        torch.save(value, tmp_path / name)
        return tmp_path / name

    return tensors


@pytest.fixture
def mlp(save):
    """A file that takes Bx16 and gives Bx4."""
    nn = torch.nn
    blocks = [
        nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.1))
        for _ in range(6)
    ]
    return save(nn.Sequential(*blocks, nn.Linear(16, 4)), name="mlp.pt")
