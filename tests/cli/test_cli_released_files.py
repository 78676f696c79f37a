"""Files as the release at 9a1ef4fe wrote them, for the model below. Never edit or remake them.

lowtide profile mlp.pt --input 2048x16 --optimizer adamw --mode swap -o profile.json
lowtide plan profile.json --budget 70% -o plan.json
lowtide advise mlp.pt --input Bx16 --budget 4MiB --batches 64,128,256 -o advice.json
lowtide cost collect profile.json -o data_set.csv
lowtide cost train data_set.csv --width 4 --epochs 2 -o cost_model.json
"""

import json
from pathlib import Path

import pytest
from torch import nn

from lowtide import Advice, Plan, Profile

FILES = Path(__file__).parents[1] / "data" / "9a1ef4fe"


def cut_to(old, new):
    """`new` without the fields that later releases have added."""
    if isinstance(old, dict):
        return {name: cut_to(value, new[name]) for name, value in old.items()}
    if isinstance(old, list):
        return [cut_to(*pair) for pair in zip(old, new, strict=True)]
    return new


@pytest.mark.parametrize("kind", [Profile, Plan, Advice])
def test_every_field_is_saved_again(kind, tmp_path):
    path = FILES / f"{kind.__name__.lower()}.json"
    kind.load(path).save(tmp_path / "again.json")
    old, new = (json.loads(file.read_text()) for file in (path, tmp_path / "again.json"))
    assert cut_to(old, new) == old


@pytest.mark.parametrize("source", ["data_set.csv", "profile.json"])
def test_the_data_set_is_collected_again(lowtide, source, tmp_path):
    lowtide("cost", "collect", FILES / source, "-o", tmp_path / "again.csv")
    assert (tmp_path / "again.csv").read_text() == (FILES / "data_set.csv").read_text()


def test_predictions_are_those_of_the_release(lowtide):
    model = ["--cost-model", FILES / "cost_model.json"]
    errors = lowtide.json("cost", "test", FILES / "data_set.csv", *model)
    assert errors["mape_percent"] == pytest.approx(71.881541)
    prediction = lowtide.json("predict", FILES / "profile.json", "--device", "H100")
    assert prediction["peak_bytes"] == 1363935


def test_the_plan_is_followed(lowtide, save):
    blocks = [
        nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.1))
        for _ in range(2)
    ]
    model = save(nn.Sequential(*blocks, nn.Linear(16, 4)))
    step = ["--input", "2048x16", "--optimizer", "adamw", "--device", "cpu"]
    result = lowtide.json("train", model, *step, "--plan", FILES / "plan.json", "--verify")
    assert result["identical"]
    assert result["swapped_bytes"] == 512 * 1024
    assert result["unplanned_evictions"] == result["unmatched_ops"] == 0
