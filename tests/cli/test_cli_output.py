"""`lowtide train -o` loses no work, and passes off nothing as more than it is."""

import resource
import signal
import subprocess
import sys

import pytest
import torch
from torch import Tensor, nn

COMMANDS = {"built": ["lowtide"], "python": [sys.executable, "-m", "lowtide"]}


@pytest.fixture
def start(device, tmp_path):
    """Starts training in the test's folder."""

    def start(command, *words, **options):
        flags = ["--budget", "1GiB", "--device", device, "--lr", "0.25"]
        line = [*COMMANDS[command], "train", *map(str, words), *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(line, text=True, cwd=tmp_path, **pipes, **options)

    return start


def finish(process):
    message = process.communicate(timeout=300)[1]
    return process.returncode, message


class Fragile(nn.Module):
    """Changes each kind of state, and only then fails on a negative input."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(4, 4))
        self.norm = nn.BatchNorm1d(4)
        self.total = nn.Buffer(torch.zeros(()))
        self.calls = 0

    def forward(self, x: Tensor):
        self.calls += 1
        self.total = self.total + x.sum()
        self.scale.detach().mul_(0.5)
        y = self.norm(x * self.scale)
        assert bool(x.min() >= 0), "a bad batch"
        return (y * x).sum()


def after(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    for x in batches:
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()
    return model.state_dict()


@pytest.fixture
def batches(tensors):
    """Two good ones in the folder x, and then a bad one."""
    good = [torch.rand(4, 4), torch.rand(4, 4)]
    for number, x in enumerate([*good, -torch.ones(4, 4)]):
        tensors(x, f"x/{number}.pt")
    return good


def test_a_step_that_fails_is_undone_and_the_one_before_is_saved(start, save, batches, tmp_path):
    model = Fragile()
    status, message = finish(start("built", save(model), "--input", "x", "-o", "out.pt"))
    assert status == 2
    assert "a bad batch" in message
    assert "Saved the weights after step 2 of 5 in out.pt" in message
    saved = torch.jit.load(tmp_path / "out.pt", "cpu")
    torch.testing.assert_close(saved.state_dict(), after(model, batches))
    assert saved.calls == 2


def test_a_python_model_is_undone_too(start, batches, tmp_path):
    status, message = finish(start("python", f"{__file__}:Fragile", "--input", "x", "-o", "out.pt"))
    assert status == 2
    assert "after step 2 of 5" in message
    torch.manual_seed(0)
    torch.testing.assert_close(torch.load(tmp_path / "out.pt", "cpu"), after(Fragile(), batches))


def test_a_batch_that_cannot_be_read_keeps_the_steps_before(
    start, save, batches, tensors, tmp_path
):
    model = Fragile()
    tensors("no tensor", "x/2.pt")
    assert "after step 2" in finish(start("built", save(model), "--input", "x", "-o", "out.pt"))[1]
    saved = torch.jit.load(tmp_path / "out.pt", "cpu")
    torch.testing.assert_close(saved.state_dict(), after(model, batches))


class Late(nn.Module):
    """Uses a weight that no optimizer can update, on a negative input."""

    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.zeros(()))
        self.shared = nn.Parameter(torch.zeros(1).expand(4))

    def forward(self, x: Tensor):
        return self.first + self.shared.sum() if bool(x.min() < 0) else self.first + 0

    @torch.jit.export
    def scribble(self, x: Tensor):
        if bool(x.min() < 0):
            self.first.detach().add_(100)
        assert bool(x.min() >= 0)
        return self.first + 0


def test_an_optimizer_that_fails_leaves_no_half_step(start, save, batches, tmp_path):
    message = finish(start("built", save(Late()), "--input", "x", "-o", "out.pt"))[1]
    assert "cannot update shared" in message
    assert torch.jit.load(tmp_path / "out.pt").first.item() == -0.5


def test_what_cannot_be_undone_is_not_saved(start, save, batches, tmp_path):
    flags = ["--input", "x", "--method", "scribble", "-o", "out.pt"]
    status, message = finish(start("built", save(Late()), *flags))
    assert status == 1
    assert "out.pt was not written" in message
    assert not (tmp_path / "out.pt").exists()


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.calls = 0

    def forward(self, x: Tensor):
        self.calls += 1
        if self.calls == 50:  # More than profiling takes.
            print("training")
        return self.weight + 0


@pytest.mark.parametrize(
    ("command", "number"),
    [("built", signal.SIGTERM), ("built", signal.SIGHUP), ("python", signal.SIGINT)],
)
def test_a_signal_saves_the_step_that_it_comes_in(start, save, tmp_path, command, number):
    flags = ["--input", "1:1..1", "--steps", "1,000,000,000", "-o", "out.pt"]
    process = start(
        command, save(Counts()), *flags, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    )
    assert "training\n" in process.stderr
    process.send_signal(number)
    process.send_signal(number)  # As timeout(1) and shells do.
    status, message = finish(process)
    assert status == -number
    saved = torch.jit.load(tmp_path / "out.pt")
    assert saved.weight.item() == -0.25 * saved.calls
    assert f"{number.name}.\nSaved the weights after step {saved.calls} of 1000000000" in message


def test_a_script_keeps_its_extra_files_when_it_is_replaced(lowtide, tensors, tmp_path):
    path, files = tmp_path / "model.pt", {"labels.json": b"[1, 2]", "a/b.bin": b"\xff\x00"}
    torch.jit.script(Counts()).save(str(path), _extra_files=files)
    done = lowtide("train", path, "--input", tensors(torch.ones(1)), "--budget", "1GiB", "-o", path)
    found = dict.fromkeys(files, "")
    assert torch.jit.load(path, _extra_files=found).calls == 5
    assert found == files
    assert "warning" not in done.stderr


def test_an_exported_program_keeps_its_extra_files_and_says_what_it_learnt(start, tmp_path):
    model, files = nn.Linear(2, 2), {"labels.json": "[1, 2]"}
    program = torch.export.export(model, (torch.ones(2),))
    torch.export.save(program, tmp_path / "in.pt2", extra_files=files)
    status, message = finish(start("python", "in.pt2", "--input", "2", "-o", "out.pt2"))
    assert status == 0
    assert "out.pt2 were trained on random inputs and the stand-in loss" in message
    found = dict.fromkeys(files, "")
    trained = torch.export.load(tmp_path / "out.pt2", extra_files=found)
    assert found == files
    assert not torch.equal(trained.state_dict["bias"].cpu(), model.bias)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("--input 2 --target batch.pt", "random inputs"),
        ("--input batch.pt --target 2", "a random target"),
        ("--input batch.pt", "the stand-in loss"),
    ],
)
def test_weights_that_learnt_nothing_do_not_replace_the_model(start, save, tensors, data, words):
    model = save(nn.Linear(2, 2))
    tensors(torch.ones(2))
    before = model.read_bytes()
    status, message = finish(start("built", model, *data.split(), "-o", "./model.pt"))
    assert status == 2
    assert f"with weights trained on {words}" in message
    assert model.read_bytes() == before


def wide():
    return nn.Linear(512, 512)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_write_that_fails_is_an_error_and_leaves_the_old_file(start, save, tmp_path, command):
    model = {"built": save(wide()), "python": f"{__file__}:wide"}[command]
    (tmp_path / "out").write_text("old")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, 2**19))

    status, message = finish(start(command, model, "--input", "512", "-o", "out", preexec_fn=limit))
    assert status == 1
    assert "Writing out failed: File too large" in message
    assert (tmp_path / "out").read_text() == "old"
    assert {path.name for path in tmp_path.iterdir()} == {"model.pt", "out"}
