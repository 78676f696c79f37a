"""The six example models train inside their budgets with unchanged results."""

import functools
import importlib
import json
import math
import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[2]))
EXAMPLES = importlib.import_module("models.examples").EXAMPLES["small"]


@pytest.fixture(scope="module")
def export(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("examples")

    @functools.cache
    def export(name):
        EXAMPLES[name].export(folder / f"{name}.pt", device)
        return folder / f"{name}.pt"

    return export


@pytest.fixture(scope="module")
def arguments(export, device):
    def arguments(name):
        example = EXAMPLES[name]
        # The workspaces of cuBLAS and cuDNN would outweigh a small batch's activations.
        scale = 1 if device == "cpu" else 64
        words = [export(name), "--deterministic"]
        for flag, data in (("--input", example.input), ("--target", example.target)):
            if data:
                words += [flag, data.with_batch(data.shape[0] * scale).spec()]
        return words

    return arguments


@pytest.fixture(scope="module")
def profile(lowtide, export, arguments):
    @functools.cache
    def profile(name):
        path = export(name).with_suffix(".json")
        lowtide("profile", *arguments(name), "-o", path)
        return path

    return profile


@pytest.mark.parametrize("strategy", ["best", "recompute", "swap"])
@pytest.mark.parametrize("percent", [75, 50])
@pytest.mark.parametrize("name", EXAMPLES)
def test_trains_inside_the_budget_with_identical_results(
    lowtide, arguments, profile, device, tmp_path, name, percent, strategy
):
    if name == "lstm" and device != "cpu":
        pytest.skip("cuDNN runs all layers as one op, which needs most of the peak at once")
    how = ["--budget", f"{percent}%", "--strategy", strategy]
    if (percent, strategy) != (50, "best"):
        lowtide("plan", profile(name), *how, "-o", tmp_path / "plan.json")
        how = ["--plan", tmp_path / "plan.json"]

    result = lowtide.json("train", *arguments(name), *how, "--steps", 5, "--verify")

    assert result["identical"]
    assert result["baseline"] == "unplanned"
    assert len(set(result["losses"])) == 5
    assert all(map(math.isfinite, result["losses"]))
    assert result["peak_bytes"] <= result["budget_bytes"]
    assert result["budget_bytes"] == pytest.approx(
        result["baseline_peak_bytes"] * percent / 100, rel=0.01
    )
    assert result["predicted_peak_bytes"] == pytest.approx(result["peak_bytes"], rel=0.02)
    assert result["unmatched_ops"] == 0
    if strategy == "recompute":
        assert result["swapped_bytes"] == 0
    if strategy == "swap":
        assert result["recomputed_bytes"] == 0


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_file_computes_what_its_eager_model_does_at_another_batch_size(export, device, name):
    example = EXAMPLES[name]
    batch = example.make_batch(device)
    losses = []
    for model in (example.build(device), torch.jit.load(export(name))):
        torch.manual_seed(1)
        with torch.no_grad(), torch.jit.optimized_execution(False):
            losses.append(example.loss(model, *batch))
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-4)


def test_ops_have_full_module_paths_and_the_models_own_source_lines(profile):
    text = json.dumps(json.loads(profile("bert").read_text()))
    assert '"model.bert.encoder.layer.5.output.dense"' in text
    assert '"modeling_bert.py:' in text
    assert '"linear.py:' not in text
