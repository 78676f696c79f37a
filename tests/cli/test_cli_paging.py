"""Each command, on a model whose weights alone are twice the budget."""

import pytest
import torch

BUDGET = 3 * 2**20


@pytest.fixture
def wide(save, device):
    if device != "cpu":
        pytest.skip("cuBLAS's workspace alone is over this budget")
    layers = [torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh()) for _ in range(24)]
    return [save(torch.nn.Sequential(*layers)), "--optimizer", "adamw", "--device", device]


def test_train(lowtide, wide):
    trained = lowtide.json("train", *wide, "--input", "32x256", "--budget", BUDGET, "--verify")
    assert trained["identical"]
    assert trained["peak_bytes"] <= BUDGET < trained["baseline_peak_bytes"] / 8


def test_a_saved_plan_is_shown_and_followed(lowtide, wide, tmp_path):
    profile, plan, page = (tmp_path / name for name in ("profile.json", "plan.json", "page.html"))
    lowtide.json("profile", *wide, "--input", "32x256", "-o", profile)
    lowtide.json("plan", profile, "--budget", BUDGET, "-o", plan)
    lowtide("report", profile, "--plan", plan, "-o", page)
    assert "(optimizer state)" in page.read_text()
    trained = lowtide.json("train", *wide, "--input", "32x256", "--plan", plan)
    assert trained["peak_bytes"] <= BUDGET
    assert trained["unplanned_evictions"] == trained["unmatched_ops"] == 0


@pytest.mark.parametrize("more", [[], ["--global-batch", "512"]])
def test_the_advised_batch_trains(lowtide, wide, more):
    advice = lowtide.json("advise", *wide, "--input", "Bx256", "--budget", BUDGET, *more)
    assert advice["best_batch"] >= 32
    sized = ["--input", f"{advice['best_batch']}x256"]
    assert lowtide.json("train", *wide, *sized, "--budget", BUDGET)["peak_bytes"] <= BUDGET
