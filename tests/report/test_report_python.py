"""Reports, the gradient order and bucket advice, from Python."""

import csv
import json
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import lowtide

DEVICE = os.environ.get("LOWTIDE_TEST_DEVICE", "cpu")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 8)
        self.lstm = nn.LSTM(8, 8, num_layers=3, bidirectional=True)
        self.head = nn.Linear(16, 10)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])


class Tangled(nn.Module):
    """Has branches, and weights that are tied, used twice, frozen or not used."""

    def __init__(self):
        super().__init__()
        self.unused, self.right, self.left, self.frozen = (nn.Linear(8, 8) for _ in range(4))
        self.embedding = nn.Embedding(10, 8)
        self.norm = nn.LayerNorm(8)
        self.frozen.requires_grad_(False)

    def forward(self, tokens):
        x = self.frozen(self.left(self.embedding(tokens)))
        return self.norm(self.left(x) * self.right(x)) @ self.embedding.weight.T


def step_of(model, batch=4):
    model.to(DEVICE)
    tokens = torch.randint(10, (5, batch), device=DEVICE)

    def step():
        model.zero_grad()
        model(tokens).square().mean().backward()

    return step


@pytest.mark.parametrize("mode", ["time", "memory", "swap"])
@pytest.mark.parametrize("build", [Recurrent, Tangled])
def test_the_gradient_order_is_what_parameter_hooks_see(build, mode):
    model = build()
    step = step_of(model)
    profile = lowtide.profile(step, mode=mode)
    seen = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: seen.append(name))
    step()
    assert profile.gradient_order == seen


def test_backward_ops_count_for_their_modules(tmp_path):
    profile = lowtide.profile(step_of(Tangled()))
    profile.report(tmp_path / "ops.csv")
    with (tmp_path / "ops.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    norm = [(row["phase"], row["op"]) for row in rows if row["module"] == "norm"]
    assert ("forward", "aten::native_layer_norm") in norm
    assert ("backward", "aten::native_layer_norm_backward") in norm
    assert max(int(row["peak_bytes"]) for row in rows) == profile.peak_bytes


def test_a_plan_is_shown_only_with_its_own_profile(tmp_path):
    small, large = (lowtide.profile(step_of(Tangled(), batch)) for batch in (4, 256))
    plan = lowtide.plan(large, "100%")
    assert "Memory at the peak" in small.diff(large)
    large.report(tmp_path / "report.html", plan)
    with pytest.raises(ValueError, match="another profile"):
        small.report(tmp_path / "other.html", plan)
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


def test_ops_alone_reports_its_hit_rate(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path))
    step = step_of(Recurrent())
    assert lowtide.profile(step).op_cache_hit_rate is None
    assert lowtide.profile(step, ops_alone=True).op_cache_hit_rate == 0
    warm = lowtide.profile(step, ops_alone=True)
    assert warm.op_cache_hit_rate == 1
    assert " alone " in warm.text()


def test_bucket_advice_is_that_of_the_command(chain, run):
    advice = lowtide.advise_buckets(lowtide.Profile.load(chain()), latency="3ms", bandwidth="5GB/s")
    assert str(advice) == run("buckets", chain(), "--latency", "3ms", "--bandwidth", "5GB/s")
    assert f"bucket_cap_mb={advice.bucket_cap_mb} " in str(advice)


RANK = """
import json, pathlib, sys
import lowtide, torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
advice = lowtide.advise_buckets(lowtide.Profile.load(sys.argv[1 + rank]))
pathlib.Path(f"advice{rank}.json").write_text(json.dumps([advice.bucket_cap_mb, str(advice)]))
dist.destroy_process_group()
"""


def test_all_ranks_get_the_same_advice_from_a_measured_link(chain, tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *loopback, "rank.py", chain(12), chain(3, "other.json")],
        check=True,
        timeout=300,
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    first, second = (json.loads((tmp_path / f"advice{r}.json").read_text()) for r in (0, 1))
    assert first == second
    assert first[1].startswith("12 gradients")
    assert 1 <= first[0] <= 12
