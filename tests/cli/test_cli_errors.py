"""Bad input gets the right exit status and a message with the cause and the way out."""

import json
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn


def rewrite(path, suffix, change):
    """Changes the records of a saved model whose names end in `suffix`."""
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in records.items():
            archive.writestr(name, change(data) if name.endswith(suffix) else data)
    return path


def zipped(path, records):
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in records.items():
            archive.writestr(name, text)


NOT_MODELS = {
    "state dict": lambda path: torch.save(nn.Linear(2, 2).state_dict(), path),
    "pickled module": lambda path: torch.save(nn.Linear(2, 2), path),
    "is a pickle": lambda path: torch.save({}, path, _use_new_zipfile_serialization=False),
    "is empty": lambda path: path.write_bytes(b""),
    "git lfs pull": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "not a TorchScript file": lambda path: zipped(path, {"notes.txt": "hello"}),
    "PyTorch 1.2": lambda path: zipped(path, {"m/version": "1\n", "m/model.json": "{}"}),
    "does not exist": lambda path: None,
    "is not a file": lambda path: path.mkdir(),
}


@pytest.mark.parametrize("words", NOT_MODELS)
def test_a_file_that_is_no_model_is_told_apart(lowtide, tmp_path, words):
    NOT_MODELS[words](tmp_path / "model.pt")
    message = lowtide.error("graph", tmp_path / "model.pt")
    assert words in message.replace(str(tmp_path), "")
    assert "model.pt" in message


def test_a_truncated_file(lowtide, mlp):
    mlp.write_bytes(mlp.read_bytes()[:-500])
    assert "truncated" in lowtide.error("graph", mlp)


@pytest.mark.parametrize(
    ("suffix", "change", "words"),
    [
        ("version", lambda _: b"99\n", "newer PyTorch"),
        ("data.pkl", lambda data: data[:-9], "damaged"),
        (".py", lambda code: code.replace(b"torch.tanh", b"torch.future"), "needs aten::future"),
        (".py", lambda code: code + b"x = " + b"(" * 99999, "nested more than 1000"),
        ("constants.pkl", lambda _: bytes(257 * 2**20), "limit of 256 MiB"),
    ],
)
def test_a_newer_damaged_or_oversized_archive(lowtide, save, suffix, change, words):
    assert words in lowtide.error("graph", rewrite(save(nn.Tanh()), suffix, change))


CUSTOM_OP = """
#include <torch/csrc/stable/library.h>
static void Same(StableIValue*, uint64_t, uint64_t) {}
STABLE_TORCH_LIBRARY(mine, m) { m.def("same(Tensor x) -> Tensor"); }
STABLE_TORCH_LIBRARY_IMPL(mine, CompositeImplicitAutograd, m) { m.impl("same", &Same); }
"""


def test_a_missing_custom_op_is_named_and_can_be_loaded(lowtide, save, tmp_path):
    model = rewrite(save(nn.Tanh()), ".py", lambda c: c.replace(b"torch.tanh", b"ops.mine.same"))
    message = lowtide.error("graph", model)
    assert "needs mine::same," in message
    assert "--load-library" in message
    assert "Cannot load" in lowtide.error("graph", model, "--load-library", model)

    root, library = Path(torch.__file__).parent, tmp_path / "mine.so"
    compiler = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", "-xc++", "-"]
    subprocess.run([*compiler, "-o", library], input=CUSTOM_OP, text=True, check=True)
    result = lowtide.json("graph", model, "--load-library", library, "--input", "2x3")
    assert [(node["kind"], node["shapes"]) for node in result["nodes"]] == [("mine::same", "2x3")]


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ([], "`input` has no input"),
        (["--input", "8x16", "8x16"], "too many inputs"),
        (["--input", "int:3"], "takes Tensor, not int:3"),
        (["--input", "8x15"], "8x15"),
        (["--input", "8x16:int64"], "dtype"),
    ],
)
def test_wrong_inputs_show_the_signature(lowtide, mlp, inputs, words):
    message = lowtide.error("profile", mlp, *inputs)
    assert words in message
    assert "forward(Tensor input) -> Tensor" in message


def test_graph_names_the_node_that_fails(lowtide, mlp):
    assert "aten::linear(8x15, 16x16, 16) failed in 0.0" in lowtide.error(
        "graph", mlp, "--input", "8x15"
    )


def test_a_target_that_does_not_fit_shows_both_shapes(lowtide, mlp):
    message = lowtide.error("profile", mlp, "--input", "8x16", "--target", "8x1")
    assert "output: 8x4" in message
    assert "target: 8x1" in message


class Overwrites(nn.Module):
    def forward(self, x: Tensor):
        return x.exp().add_(1)


class NoDerivative(nn.Module):
    def forward(self, x: Tensor):
        return torch.igamma(x.abs(), x.abs())


class Discrete(nn.Module):
    def forward(self, x: Tensor):
        return x.argmax()


@pytest.mark.parametrize(
    ("module", "words"),
    [(Overwrites, "inplace"), (NoDerivative, "igamma"), (Discrete, "has no gradient")],
)
def test_a_model_without_gradients_points_to_forward_only(lowtide, save, module, words):
    model = save(module())
    message = lowtide.error("train", model, "--input", "4x4", "--budget", "50%")
    assert words in message
    assert "--forward-only" in message
    assert lowtide.json("profile", model, "--input", "4x4", "--forward-only")["op_count"] > 0


def test_a_frozen_module_cannot_be_trained(lowtide, save):
    model = save(torch.jit.freeze(torch.jit.script(nn.Linear(4, 4).eval())))
    message = lowtide.error("train", model, "--input", "4x4", "--budget", "50%")
    assert "is frozen" in message
    assert "--forward-only" in message


@pytest.mark.parametrize("training", [False, True])
def test_only_an_eval_mode_trace_gets_a_warning(lowtide, save, training):
    module = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).train(training)
    done = lowtide("train", save(module, torch.zeros(2, 4)), "--input", "4x4", "--budget", "1GiB")
    assert ("model.train() before tracing" in done.stderr) != training


def test_a_device_fixed_by_tracing_is_named(lowtide, save, device):
    other = "cuda:0" if device == "cpu" else "cpu"
    model = save(lambda x: x + torch.ones(x.shape), torch.zeros(2))
    rewrite(model, ".py", lambda code: code.replace(b'"cpu"', f'"{other}"'.encode()))
    for command in ("graph", "profile"):
        assert f"Pass --device {other}" in lowtide.error(command, model, "--input", "2")


def test_no_gpu(lowtide, mlp):
    message = lowtide.error(
        "graph", mlp, "--device", "cuda", environment={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert "GPU" in message
    assert "cpu" in message


@pytest.fixture
def profile(lowtide, mlp, tmp_path):
    lowtide("profile", mlp, "--input", "4096x16", "-o", tmp_path / "profile.json")
    return tmp_path / "profile.json"


def test_a_plan_for_another_model_is_refused(lowtide, save, profile, tmp_path):
    lowtide("plan", profile, "--budget", "100%", "-o", tmp_path / "plan.json")
    other = save(nn.Linear(16, 4))
    message = lowtide.error("train", other, "--input", "8x16", "--plan", tmp_path / "plan.json")
    assert "mlp.pt" in message


def test_damaged_newer_and_mixed_up_json(lowtide, mlp, profile):
    text = profile.read_text()
    assert "profile" in lowtide.error("train", mlp, "--input", "8x16", "--plan", profile)
    assert "is the input" in lowtide.error("plan", profile, "--budget", "50%", "-o", profile)
    profile.write_text(text[: len(text) // 2])
    assert "damaged" in lowtide.error("plan", profile, "--budget", "50%")
    profile.write_text(json.dumps(json.loads(text) | {"format_version": 999}))
    assert "999" in lowtide.error("plan", profile, "--budget", "50%")


@pytest.mark.parametrize("command", [["profile"], ["train", "--budget", "1GiB"]])
@pytest.mark.parametrize("output", ["x/2.pt", "y.pt", "loss.pt", "net.py"])
def test_an_output_replaces_nothing_that_is_read(lowtide, save, tensors, tmp_path, command, output):
    for name in ("x/1.pt", "x/2.pt", "y.pt"):
        tensors(torch.zeros(2), name)
    (tmp_path / "net.py").write_text("def build(): ...")
    model = tmp_path / "net.py:build" if output == "net.py" else save(nn.Linear(2, 2))
    loss = save(nn.MSELoss(), name="loss.pt")
    flags = ["--input", tmp_path / "x", "--target", tmp_path / "y.pt", "--loss", loss]
    before = (tmp_path / output).read_bytes()
    assert "would replace" in lowtide.error(*command, model, *flags, "-o", tmp_path / output)
    assert (tmp_path / output).read_bytes() == before


def test_a_budget_that_cannot_be_met_names_the_lowest_peak_and_writes_nothing(
    lowtide, mlp, profile, tmp_path
):
    output = tmp_path / "kept"
    output.write_text("as it was")
    for command in (["plan", profile], ["train", mlp, "--input", "4096x16"]):
        assert "lowest" in lowtide.error(*command, "--budget", "10KiB", "-o", output, status=3)
    assert output.read_text() == "as it was"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "either --budget"),
        (["--budget", "50%", "--plan", "plan.json"], "either --budget"),
        (["--budget", "lots"], "lots"),
        (["--budget", "50%", "--strategy", "magic"], "recompute"),
        (["--budget", "50%", "--steps", "0"], "1 or more"),
        (["--budget", "50%", "--lr", "nan"], "--lr"),
        (["--budget", "50%", "--host-limit", "16"], "16GiB"),
        (["--budget", "50%", "--optimizer", "lion"], "adamw"),
        (["--budget", "50%", "--autocast", "fp16"], "scaler"),
        (["--budget", "50%", "--loss", "mse"], "--target"),
        (["--budget", "50%", "--loss", "hinge"], "cross-entropy"),
        (["--budget", "50%", "--method", "encode"], "one of: forward"),
        (["--budget", "50%", "--swap-dir", "missing/folder"], "missing/folder"),
        (["--budget", "50%", "-o", "missing/out.pt"], "missing"),
        (["--budget", "50%", "--fast"], "lowtide train --help"),
    ],
)
def test_wrong_usage(lowtide, save, flags, words):
    assert words in lowtide.error("train", save(nn.Linear(2, 2)), "--input", "2", *flags)


def test_help_and_unknown_commands(lowtide):
    assert "--verify" in lowtide("train", "--help").stdout
    assert lowtide("--version").stdout.startswith("lowtide ")
    assert "'fit' is not" in lowtide.error("fit")
    assert "profile" in lowtide.error()
