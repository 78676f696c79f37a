"""`lowtide advise`, against profiles of the sizes that it predicts."""

import json
from pathlib import Path

import pytest
from torch import nn

SAMPLE = Path(__file__).parents[1] / "data" / "advice_v1.json"


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 16)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = (layer(x) @ x.transpose(1, 2)).softmax(-1) @ x
        return x[:, :-1]


def estimate(advice, batch, method="none"):
    [found] = [each for each in advice["methods"] if each["name"] == method]
    return next(each for each in found["estimates"] if each["batch"] == batch)


@pytest.fixture
def advise(lowtide, device):
    return lambda *words: lowtide.json("advise", *words, "--device", device)


def test_the_largest_batch_fits_and_a_planned_one_trains(lowtide, advise, mlp, device):
    if device != "cpu":
        pytest.skip("cuBLAS's workspace alone is over this budget")
    flags = ["--optimizer", "adamw", "--loss", "cross-entropy"]

    def sized(batch):
        return [mlp, "--input", f"{batch}x16", "--target", f"{batch}:int64:0..4", *flags]

    advice = advise(*sized("B"), "--budget", "1", "MiB", "--batches", "4,", "8,", "12")
    none, *_, both = advice["methods"]
    largest = none["largest_batch"]
    peaks = [lowtide.json("profile", *sized(b))["peak_bytes"] for b in (largest, largest + 1)]
    assert peaks[0] == estimate(advice, largest)["peak_bytes"]
    assert peaks[0] <= 2**20 < peaks[1]
    assert both["largest_batch"] > 2 * largest
    trained = lowtide.json("train", *sized(both["largest_batch"]), "--budget", "1MiB")
    assert trained["peak_bytes"] <= 2**20


def test_a_length_grows_with_its_square(lowtide, advise, save):
    model = save(Attention())
    advice = advise(model, "--input", "2xB:int64:0..50", "--at", "384", "--budget", "256MiB")
    measured = lowtide.json("profile", model, "--input", "2x384:int64:0..50")
    assert estimate(advice, 384)["peak_bytes"] == pytest.approx(measured["peak_bytes"], rel=0.02)
    assert advice["throughput_power"] == 1


def test_a_patch_grows_with_its_cube_in_steps_of_its_stride(lowtide, advise, save):
    layers = [nn.Conv3d(1, 4, 2, stride=2), nn.GELU(), nn.AvgPool3d(2)]
    model = save(nn.Sequential(*layers, nn.Upsample(scale_factor=4.0), nn.GELU()))
    flags = ["--batches", "[32, 40, 48]", "--at", "96", "--budget", "256MiB"]
    advice = advise(model, "--input", "[2,1,B,B,B]", *flags)
    measured = lowtide.json("profile", model, "--input", "2x1x96x96x96")
    assert estimate(advice, 96)["peak_bytes"] == pytest.approx(measured["peak_bytes"], rel=0.02)
    assert advice["throughput_power"] == 3
    assert [method["largest_batch"] % 4 for method in advice["methods"]] == [0] * 4


def test_saved_advice_is_shown_again_without_the_model(lowtide, mlp, tmp_path, device):
    saved, page = tmp_path / "advice.json", tmp_path / "advice.html"
    flags = ["--budget", "256MiB", "--global-batch", "96", "--tag", "rack 7", "--device", device]
    first = lowtide("advise", mlp, "--input", "bx16", *flags, "-o", saved).stdout
    mlp.unlink()
    again = lowtide("advise", saved, "-o", page).stdout
    assert again.replace(page.name, saved.name) == first
    assert "on rack 7" in first
    assert "rack 7" in page.read_text()
    advice = lowtide.json("advise", saved)
    assert advice == json.loads(saved.read_text())
    assert advice["best_batch"] * advice["accumulation_steps"] == 96


def test_version_1_opens_and_damage_is_named(lowtide, tmp_path):
    advice = json.loads(SAMPLE.read_text())
    assert lowtide.json("advise", SAMPLE) == advice
    assert "is advice, not a profile" in lowtide.error("plan", SAMPLE, "--budget", "50%")
    assert "only -o and --json" in lowtide.error("advise", SAMPLE, "--budget", "1GiB")
    advice["methods"][1]["estimates"].reverse()
    (tmp_path / "a.json").write_text(json.dumps(advice))
    assert "is damaged: methods[1]" in lowtide.error("advise", tmp_path / "a.json")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--input Bx16 --batches 4,8", "Too few batch sizes: 4 and 8"),
        ("--input Bx16 --batches 8 8 8", "8 is given more than once"),
        ("--input Bx16 --budget 50%", "write a size such as 20GiB"),
        ("--input Bx16 --global-batch 1.024", "is ambiguous"),
        ("--input Bx16,384", "is ambiguous"),
        ("--input Bx16 -o advice.txt", "End it in .json"),
        ("--input 8x16", "No --input has a B"),
        ("--input 2Bx16", "No --input has a B"),
        ("--input Bx15", "With B = 4"),
    ],
)
def test_wrong_usage_is_explained(lowtide, mlp, words, message):
    assert message in lowtide.error("advise", mlp, *words.split())


def test_a_budget_below_the_weights_has_no_advice(lowtide, save):
    model = save(nn.Linear(16, 1024))
    words = ["advise", model, "--input", "Bx16", "--budget", "10KiB"]
    assert "lowest reachable peak" in lowtide.error(*words, status=3)


def test_other_commands_refuse_a_b(lowtide, mlp):
    assert "Only `lowtide advise`" in lowtide.error("profile", mlp, "--input", "Bx16")
