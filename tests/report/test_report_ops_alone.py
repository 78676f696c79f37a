"""`bench-op` and `profile --ops-alone`."""

import json
import os

import pytest
import torch

DEVICE = ["--device", os.environ.get("LOWTIDE_TEST_DEVICE", "cpu")]


@pytest.mark.parametrize(
    ("words", "shape", "flops"),
    [
        ("linear --input 3x5x8 --out 4", "3x5x4", 2 * 60 * 8),
        ("conv --input 2x4x9 --out 6 --dilation 2", "2x6x5", 2 * 60 * 4 * 3),
        ("conv --input 2x4x8x8 --out 6 --stride 2 --padding 1 --groups 2", "2x6x4x4", 2 * 192 * 18),
    ],
)
def test_bench_op_times_a_layer(run, words, shape, flops):
    times = run("bench-op", *words.split(), *DEVICE, "--json")
    assert (times["output_shape"], times["forward_flops"]) == (shape, flops)
    assert times["forward_seconds"] > 0 and times["backward_seconds"] > 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("lstm --input 2x4 --out 4", "conv"),
        ("linear --input 2x4:int64 --out 4", "floating-point"),
        ("linear --input 2x4 --out 4 --stride 2", "no kernel"),
        ("conv --input 2x4 --out 4", "channels"),
        ("conv --input 2x4x8x8 --out 4 --groups 3", "do not divide"),
        ("conv --input 2x4x8x8 --out 4 --kernel 9", "more than the padded input"),
    ],
)
def test_bench_op_says_why_a_layer_does_not_fit(run, words, cause):
    assert cause in run("bench-op", *words.split(), *DEVICE, status=2)


def save_model(path, classes):
    nn = torch.nn
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout(0.5)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(144, classes))
    torch.jit.script(model).save(str(path))


def test_every_op_is_timed_and_a_similar_model_shares_the_cache(run, tmp_path):
    def profile(classes):
        save_model(tmp_path / "model.pt", classes)
        words = ["model.pt", "--input", "2x3x8x8", *DEVICE, "--ops-alone", "-o", "profile.json"]
        alone = run("profile", *words, "--json")["ops_alone"]
        ops = json.loads((tmp_path / "profile.json").read_text())["ops"]
        assert [op["name"] for op in ops if op["alone_seconds"] <= 0] == []
        return alone["cache_hits"], alone["cache_misses"], [op["alone_seconds"] for op in ops]

    hits, distinct, times = profile(classes=5)
    assert hits == 0
    assert profile(classes=5) == (distinct, 0, times)
    hits, misses, _ = profile(classes=7)
    assert hits > 0 and misses > 0
