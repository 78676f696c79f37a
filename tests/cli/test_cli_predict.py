"""`lowtide predict` and `lowtide cost`, on profiles of real steps."""

import json

import pytest
import torch
from torch import nn


class Attention(nn.Module):
    """At batch size 4, its activations are as large as its weights."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(64, 64)
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))
        self.norm = nn.LayerNorm(64)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            y = layer(self.norm(x))
            x = x + torch.softmax(y @ y.transpose(1, 2), -1) @ y
        return x


def convolutions():
    blocks = [nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)]
    return nn.Sequential(*blocks, nn.Conv2d(8, 16, 3, 2, groups=2), nn.Flatten(), nn.Linear(784, 8))


@pytest.fixture
def profile(lowtide, mlp, tmp_path):
    lowtide("profile", mlp, "--input", "256x16", "-o", tmp_path / "profile.json")
    return tmp_path / "profile.json"


@pytest.mark.parametrize(
    ("build", "sample"), [(Attention, "16:int64:0..63"), (convolutions, "8x16x16")]
)
def test_another_batch_size_has_the_shapes_and_peak_that_are_measured(
    lowtide, save, tmp_path, build, sample
):
    model = save(build())
    small, large, guess = (tmp_path / f"{name}.json" for name in ("small", "large", "guess"))
    lowtide("profile", model, "--input", f"4x{sample}", "-o", small)
    lowtide("profile", model, "--input", f"40x{sample}", "-o", large)
    said = lowtide.json("predict", small, "--batch", 40, "-o", guess)
    assert said["batch_ratio"] == 10
    assert said["step_seconds"] > said["measured_step_seconds"]

    measured, predicted = json.loads(large.read_text()), json.loads(guess.read_text())
    for records, field in (("values", "shape"), ("ops", "arguments")):
        assert [r[field] for r in predicted[records]] == [r[field] for r in measured[records]]
    assert said["peak_bytes"] == pytest.approx(measured["peak_bytes"], rel=0.05)


class TimeFirst(torch.nn.Linear):
    def forward(self, x):
        return x.transpose(0, 1).sin() @ self.weight


def test_the_batch_is_the_inputs_first_size_however_it_is_first_read(lowtide, save, tmp_path):
    path = tmp_path / "profile.json"
    lowtide("profile", save(TimeFirst(8, 8)), "--input", "4x24x8", "-o", path)
    assert lowtide.json("predict", path, "--batch", 48)["batch_ratio"] == 12


def test_a_prediction_is_marked_wherever_it_is_shown(lowtide, profile, tmp_path):
    guess, page = tmp_path / "guess.json", tmp_path / "page.html"
    mark = "NVIDIA L4 (predicted from "
    for words in (
        ["predict", profile, "--device", "l4", "-o", guess],
        ["plan", guess, "--budget", "80%"],
        ["report", guess],
    ):
        shown = lowtide(*words).stdout
        assert mark in shown
        assert "no samples from NVIDIA L4" in shown
    lowtide("report", guess, "-o", page)
    assert mark in page.read_text()
    assert "is a prediction" in lowtide.error("cost", "collect", guess, "-o", tmp_path / "d.csv")


def test_a_model_is_trained_tuned_and_tested_on_what_was_collected(lowtide, profile, tmp_path):
    data, model = tmp_path / "data.csv", tmp_path / "model.json"
    assert lowtide.json("cost", "collect", profile, "-o", data)["rows"] > 10
    shipped = lowtide.json("cost", "test", data)
    assert {"linear", "gelu", "batch_norm"} <= set(shipped["by_op"])
    for action in ("train", "tune"):
        lowtide("cost", action, data, "-o", model)
        fitted = lowtide.json("cost", "test", data, "--cost-model", model)
        assert fitted["mape_percent"] < shipped["mape_percent"]
    assert lowtide.json("predict", profile, "--device", "T4", "--cost-model", model)["predicted"]


def test_wrong_usage_gets_a_clear_message(lowtide, profile, tmp_path):
    data = tmp_path / "data.csv"
    data.write_text("device,op,shape\nT4,add,8x8\n")
    assert "missing the columns dtype, milliseconds" in lowtide.error("cost", "test", data)
    data.write_text("device,op,dtype,shape,milliseconds\nT9,add,float32,8x8,0.1\n")
    assert "Unknown device 'T9'" in lowtide.error("cost", "test", data)
    assert "Unknown device 'T9'" in lowtide.error("predict", profile, "--device", "T9")
    assert "--device H200" in lowtide.error("predict", profile)
    assert "with -o" in lowtide.error("cost", "train", data)
    assert "would replace" in lowtide.error("cost", "train", data, "-o", data)
    assert "not one of collect" in lowtide.error("cost", "fit", data)
