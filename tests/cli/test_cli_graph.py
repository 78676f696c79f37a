"""`lowtide graph` and `lowtide profile` on the kinds of file that exist."""

import inspect
import zipfile

import pytest
import torch
from torch import Tensor, nn

MIB = 2**20


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.ModuleList([nn.Tanh()])
        self.right = nn.ModuleList([nn.Tanh()])

    def forward(self, x: Tensor, scale: float = 2.0):
        a = self.left[0](x)
        b = self.right[0](a.t())
        return torch.mul(b, scale)


class Branches(nn.Module):
    def forward(self, x: Tensor, rounds: int):
        with torch.no_grad():
            limit = x.abs()
        for i in range(rounds):
            x = x.sin() if i % 3 == 0 else x.cos()
        if rounds < 0:
            raise ValueError("rounds is negative")
        return x + limit


def nodes_of(result, kind):
    return [node for node in result["nodes"] if node["kind"] == kind]


@pytest.mark.parametrize("traced", [False, True])
def test_nodes_have_their_module_and_source_line(lowtide, save, traced):
    result = lowtide.json("graph", save(Towers(), *([torch.zeros(2, 2)] if traced else [])))
    lines, start = inspect.getsourcelines(Towers)
    line = start + next(i for i, text in enumerate(lines) if "self.right[0]" in text)
    left, right = nodes_of(result, "aten::tanh")
    assert (left["module"], right["module"]) == ("left.0", "right.0")
    assert right["source"] == f"test_cli_graph.py:{line}"
    assert not nodes_of(result, "prim::CallMethod")


def test_nodes_are_measured_and_freed_at_their_last_use(lowtide, save):
    result = lowtide.json("graph", save(Towers()), "--input", "1024x256")
    assert result["signature"] == "forward(Tensor x, float scale=2.) -> Tensor"
    rows = [
        (node["kind"], node["shapes"], node["output_bytes"] // MIB, node["last_use"])
        for node in result["nodes"]
    ]
    assert rows == [
        ("aten::tanh", "1024x256", 1, 1),
        ("aten::t", "256x1024", 0, 2),
        ("aten::tanh", "256x1024", 1, 3),
        ("aten::mul", "256x1024", 1, 4),
    ]
    assert [node["active_bytes"] // MIB for node in result["nodes"]] == [2, 2, 2, 2]
    assert result["peak_bytes"] // MIB == 3
    assert all(node["seconds"] > 0 for node in result["nodes"])


def test_branches_loops_and_with_blocks_are_stepped_through(lowtide, save):
    model = save(Branches())
    result = lowtide.json("graph", model, "--input", "4", "int:7")
    assert nodes_of(result, "aten::sin")[0]["runs"] == 3
    assert nodes_of(result, "aten::cos")[0]["runs"] == 4
    assert nodes_of(result, "prim::RaiseException")[0]["runs"] == 0
    assert "prim::Loop" in lowtide("graph", model, "--input", "4", "int:1").stdout
    assert "rounds is negative" in lowtide.error("graph", model, "--input", "4", "int:-1")


def test_a_frozen_file_can_be_analysed(lowtide, save):
    model = save(torch.jit.freeze(torch.jit.script(nn.Conv2d(3, 8, 1).eval())))
    graph = lowtide.json("graph", model, "--input", "1x3x256x256")
    profile = lowtide.json("profile", model, "--input", "1x3x256x256", "--forward-only")
    assert nodes_of(graph, "aten::conv2d")[0]["shapes"] == "1x8x256x256"
    assert profile["peak_bytes"] == pytest.approx(graph["peak_bytes"], rel=0.01)


def test_every_mode_profiles_the_same_step(lowtide, mlp):
    time, memory, swap = (
        lowtide.json("profile", mlp, "--input", "4096x16", "--mode", mode)
        for mode in ("time", "memory", "swap")
    )
    assert time["op_count"] == memory["op_count"] == swap["op_count"] > 0
    assert time["step_seconds"] > 0
    assert swap["peak_bytes"] == pytest.approx(memory["peak_bytes"], rel=0.01)


def test_control_characters_in_names_stay_text(lowtide, save):
    model = nn.Sequential()
    model.add_module("a\x1b[2J(b)", nn.Tanh())
    text = lowtide("graph", save(model), "--input", "2").stdout
    assert "\x1b" not in text
    assert "a\\x1b[2J(b)" in text.replace("\\x1B", "\\x1b")


OLD_CODE = """op_version_set = 1
class Old(Module):
  __parameters__ = ["weight", ]
  weight : Tensor
  training : bool
  def forward(self: __torch__.Old, a: Tensor, b: Tensor) -> Tensor:
    return torch.sum(torch.mul(self.weight, torch.div(a, b)))
"""


def test_an_old_file_keeps_the_meaning_of_its_ops(lowtide, tmp_path):
    """Until PyTorch 1.6, dividing integers truncated. Such files have no debug records either."""
    old = tmp_path / "old.pt"
    pickle = (
        b"\x80\x02c__torch__\nOld\n)\x81}(X\x06\x00\x00\x00weight"
        b"ctorch._utils\n_rebuild_tensor_v2\n((X\x07\x00\x00\x00storagectorch\nFloatStorage\n"
        b"X\x01\x00\x00\x000X\x03\x00\x00\x00cpuK\x01tQK\x00(K\x01t(K\x01t\x88"
        b"ccollections\nOrderedDict\n)RtRX\x08\x00\x00\x00training\x88ub."
    )
    with zipfile.ZipFile(old, "w") as archive:
        archive.writestr("old/version", "2\n")
        archive.writestr("old/code/__torch__.py", OLD_CODE)
        archive.writestr("old/constants.pkl", b"\x80\x02).")
        archive.writestr("old/data.pkl", pickle)
        archive.writestr("old/data/0", torch.ones(1).numpy().tobytes())

    inputs = ["1:int64:7..7", "1:int64:2..2"]
    result = lowtide.train(old, "--input", *inputs, "--lr", 1, "--steps", 2, "--verify")

    assert result["losses"] == [3, -6]
    assert result["identical"]
