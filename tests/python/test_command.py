"""The models that only the Python package's command opens."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from device import DEVICE, SCALE
from harness import execute
from nets import ROWS, WIDTH, batch, net, train

NETS = Path(__file__).with_name("nets.py")


def run_train(model, *more, budget="50%"):
    options = ["--input", f"{ROWS * SCALE}x{WIDTH}", "--device", DEVICE, "--deterministic"]
    command = ["train", model, *options, "--budget", budget, "--verify", "--json", *more]
    return subprocess.run(
        [sys.executable, "-m", "lowtide", *command], capture_output=True, text=True
    )


@pytest.mark.parametrize("kind", ["function", "pt2"])
def test_it_trains_at_half_its_memory(kind, tmp_path):
    if kind == "pt2":
        torch.export.save(torch.export.export(net(), (batch(),)), tmp_path / "net.pt2")
    done = run_train(tmp_path / "net.pt2" if kind == "pt2" else f"{NETS}:net")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["identical"]
    assert result["peak_bytes"] <= result["baseline_peak_bytes"] / 2


@pytest.mark.parametrize(
    ("model", "advice"), [(f"{NETS}:batch", "Return a torch.nn.Module"), ("none.pt2", "none.pt2")]
)
def test_what_is_no_model_is_refused(model, advice):
    done = run_train(model)
    assert done.returncode == 2
    assert advice in done.stderr
    assert "Traceback" not in done.stderr


def test_a_data_loaders_batch_brings_its_target(tmp_path):
    x, y = batch().cpu(), torch.randint(WIDTH, (ROWS * SCALE,))
    torch.save([x, y], tmp_path / "batch.pt")
    words = ["train", f"{NETS}:net", "--input", tmp_path / "batch.pt", "--budget=1GiB", "--json"]
    output = subprocess.check_output([sys.executable, "-m", "lowtide", *words, "--device=cpu"])
    torch.manual_seed(0)
    model = net().cpu()
    torch.manual_seed(0)
    expected = torch.nn.functional.cross_entropy(model(x), y).item()
    assert json.loads(output)["losses"][0] == pytest.approx(expected)


FAILS_ONCE_SAVED = """
import os, torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
    def forward(self, x):
        assert not os.path.exists({output!r}), "the disk is gone"
        return self.weight + 0 * x.sum()
"""


def test_trained_weights_outlast_a_verification_that_fails(tmp_path):
    output = tmp_path / "out.pt"
    (tmp_path / "net.py").write_text(FAILS_ONCE_SAVED.format(output=str(output)))
    done = run_train(tmp_path / "net.py:Net", "--lr", "1", "-o", output, budget="1GiB")
    assert done.returncode == 1
    assert "not verified" in done.stderr
    assert "the disk is gone" in done.stderr
    assert json.loads(done.stdout)["losses"] == [0, -1, -2, -3, -4]
    assert torch.load(output)["weight"] == -5


def lowtide_command(*words):
    command = [sys.executable, "-m", "lowtide", *map(str, words), "--json"]
    return json.loads(subprocess.check_output(command))


def test_a_script_follows_the_commands_plan_and_is_profiled_by_module(tmp_path):
    file, profile, plan = (tmp_path / name for name in ("net.pt", "profile.json", "plan.json"))
    torch.jit.script(net()).save(file)
    options = ["--input", f"{ROWS * SCALE}x{WIDTH}", "--device", DEVICE]
    lowtide_command("profile", file, *options, "-o", profile)
    lowtide_command("plan", profile, "--budget", "60%", "-o", plan)

    def scenario(run):
        run.cleanup.callback(torch._C._set_graph_executor_optimize, True)
        train(run, run.limit(torch.jit.load(file), plan=plan), steps=5)
        last = run.tide._last_step
        assert last.swapped_bytes + last.recomputed_bytes > 0
        assert last.unmatched_ops < 12  # The loss is not the command's.
        train(run, run.limit(torch.jit.load(file)), steps=2)
        assert {"0.norm", "9.down"} <= {op["module"] for op in run.saved_profile()["ops"]}

    execute(scenario, "1TiB")
