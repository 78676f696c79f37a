"""`lowtide train` gives what an ordinary PyTorch loop gives."""

import json

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional

OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, lr=0.05),
    "adamw": lambda weights: torch.optim.AdamW(weights, lr=0.05, fused=True),
}


def train_in_python(path, batches, loss_of, device, optimizer="sgd", autocast=False, seed=0):
    model = torch.jit.load(path, map_location=device).train()
    step = OPTIMIZERS[optimizer](list(model.parameters()))
    torch.manual_seed(seed)
    losses = []
    for x, target in batches:
        step.zero_grad()
        with (
            torch.jit.optimized_execution(False),
            torch.autocast(torch.device(device).type, torch.bfloat16, enabled=autocast),
        ):
            loss = loss_of(model(x.to(device)), target.to(device))
        loss.backward()
        step.step()
        losses.append(loss.item())
    return model, losses


def assert_same_weights(path, expected, device):
    actual = torch.jit.load(path, map_location=device).state_dict()
    # On a GPU, the two processes may pick other kernels.
    exact = {"rtol": 0, "atol": 0} if device == "cpu" else {"rtol": 1e-2, "atol": 1e-2}
    torch.testing.assert_close(actual, expected.state_dict(), **exact)


@pytest.mark.parametrize(
    ("optimizer", "autocast"), [("sgd", False), ("adamw", False), ("sgd", True)]
)
def test_weights_and_losses_equal_a_python_loops(
    lowtide, mlp, tensors, device, tmp_path, optimizer, autocast
):
    x, target = torch.randn(4096, 16), torch.randint(4, (4096,))
    flags = ["--optimizer", optimizer, "--lr", 0.05, "--seed", 7, "--steps", 4]
    flags += ["--budget", "60%" if device == "cpu" else "100%"]
    flags += ["--autocast", "bf16"] if autocast else []
    data = ["--input", tensors(x), "--target", tensors(target, "target.pt")]

    result = lowtide.json("train", mlp, *data, *flags, "-o", tmp_path / "out.pt")

    model, losses = train_in_python(
        mlp, [(x, target)] * 4, functional.cross_entropy, device, optimizer, autocast, seed=7
    )
    assert result["losses"] == pytest.approx(losses, rel=0 if device == "cpu" else 1e-3, abs=0)
    assert_same_weights(tmp_path / "out.pt", model, device)
    assert result["peak_bytes"] <= result["budget_bytes"]


def test_a_folder_is_cycled_in_natural_order_and_planned_for_its_largest_batch(
    lowtide, mlp, tensors, device, tmp_path
):
    batches = [(torch.randn(rows, 16), torch.randn(rows, 4)) for rows in (2048, 4096, 1024)]
    for number, (x, target) in zip((2, 9, 10), batches, strict=True):
        tensors(x, f"x/batch{number}.pt")
        tensors(target, f"y/batch{number}.pt")
    (tmp_path / "x/README.txt").write_text("not a batch")
    (tmp_path / "x/._batch2.pt").write_text("macOS metadata")
    flags = ["--input", tmp_path / "x", "--target", tmp_path / "y", "--lr", 0.05, "--steps", 5]
    flags += ["--budget", "60%" if device == "cpu" else "100%"]

    result = lowtide.json("train", mlp, *flags, "-o", tmp_path / "out.pt")

    model, _ = train_in_python(mlp, batches + batches[:2], functional.mse_loss, device)
    assert_same_weights(tmp_path / "out.pt", model, device)
    assert result["peak_bytes"] <= result["budget_bytes"]


class Huber(nn.Module):
    def forward(self, output: Tensor, target: Tensor):
        return functional.smooth_l1_loss(output, target)


@pytest.mark.parametrize("name", ["bce", "Cross_Entropy", "file"])
def test_named_and_scripted_losses(lowtide, save, tensors, device, name):
    model = save(nn.Linear(8, 5))
    x = torch.randn(3, 6, 8)
    loss, target, loss_of = {
        "bce": (name, torch.rand(3, 6, 5), functional.binary_cross_entropy_with_logits),
        "Cross_Entropy": (
            name,
            torch.randint(5, (3, 6)),
            lambda output, target: functional.cross_entropy(output.transpose(1, 2), target),
        ),
        "file": (save(Huber(), name="loss.pt"), torch.randn(3, 6, 5), Huber()),
    }[name]
    data = ["--input", tensors(x), "--target", tensors(target, "target.pt")]
    result = lowtide.train(model, *data, "--loss", loss, "--lr", 0.05, "--steps", 2)
    _, losses = train_in_python(model, [(x, target)] * 2, loss_of, device)
    assert result["losses"] == pytest.approx(losses, rel=1e-5)


class Heads(nn.Module):
    """Outputs whose mean or mean square does not depend on the weights."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x: Tensor):
        normal = functional.layer_norm(self.b(x), [8])
        return self.a(x).softmax(-1), [normal, x.argmax(-1)], {"value": self.c(x).mean()}


def test_the_default_loss_trains_every_floating_output(lowtide, save, tmp_path):
    model = save(Heads())
    result = lowtide.train(model, "--input", "32x8", "--lr", 0.01, "-o", tmp_path / "out.pt")
    before = torch.jit.load(model).state_dict()
    for name, after in torch.jit.load(tmp_path / "out.pt", "cpu").state_dict().items():
        assert (after - before[name]).abs().max() > 1e-5, name
    assert result["losses"][-1] < result["losses"][0]


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(3.0))

    def forward(self, x: Tensor):
        return {"logits": x * self.weight, "loss": self.weight * x.sum()}


def test_an_output_named_loss_is_the_loss(lowtide, save):
    result = lowtide.train(save(WithLoss()), "--input", "4:1..1", "--lr", 0.25, "--steps", 2)
    assert result["losses"] == [12, 8]


class Stateful(nn.Module):
    history: list[Tensor]

    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(8, 8)
        self.state = torch.zeros(0)
        self.history = [torch.ones(8)]
        self.calls = 0

    def forward(self, x: Tensor):
        self.calls += 1
        if self.state.numel() == 0:
            self.state = torch.zeros_like(x)
        self.state = torch.tanh(self.cell(x + self.state) * self.history[-1])
        self.history = [self.history[-1], self.state.mean(0)]
        return self.state.square().sum() * self.calls


def test_state_in_attributes_is_detached_between_steps_and_unchanged_by_profiling(
    lowtide, save, tensors, device, tmp_path
):
    eager, x = Stateful(), torch.randn(4, 8)
    flags = ["--input", tensors(x), "--lr", 0.05, "--steps", 3, "--verify"]
    result = lowtide.train(save(eager), *flags, "-o", tmp_path / "out.pt")

    optimizer, losses = torch.optim.SGD(eager.parameters(), lr=0.05), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = eager(x)
        loss.backward()
        optimizer.step()
        eager.state, eager.history = eager.state.detach(), [h.detach() for h in eager.history]
        losses.append(loss.item())
    assert result["identical"]
    assert result["losses"] == pytest.approx(losses, rel=1e-4)
    assert torch.jit.load(tmp_path / "out.pt", device).calls == 3


class Spreads(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.mix = nn.Buffer(torch.eye(512).to_sparse())

    def forward(self, x: Tensor, edges: Tensor):
        for _ in range(6):
            x = torch.mm(edges, self.linear(x)).tanh()
        return torch.mm(self.mix, x).square().mean()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_input_trains_under_a_plan(lowtide, save, tensors, device, tmp_path, layout):
    model, x = Spreads(), torch.randn(512, 8)
    edges = torch.eye(512).roll(1, 0).to_sparse(layout=layout)
    flags = ["--input", tensors({"x": x, "edges": edges}), "--verify", "-o", tmp_path / "out.pt"]
    budget = "85%" if device == "cpu" else "100%"
    result = lowtide.json("train", save(model), *flags, "--budget", budget)
    assert result["identical"]
    assert result["losses"][0] == pytest.approx(model(x, edges).item(), rel=1e-4)


def filters(x):
    for _ in range(12):
        x = torch.sin(x) * 1.5
    return x


def test_without_parameters_the_inputs_gradient_is_computed(lowtide, save):
    model = save(filters, torch.zeros(2, 2))
    result = lowtide.json("train", model, "--input", "512x512", "--budget", "70%", "--verify")
    assert result["identical"]
    assert result["peak_bytes"] <= 0.7 * result["baseline_peak_bytes"]


class Counting(nn.Module):
    """Keeps a count in a constant, where no snapshot reaches it."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.count = torch.zeros(())

    def forward(self, x):
        return self.linear(x) * self.count.add_(1)


def test_verify_names_the_first_difference(lowtide, save):
    model = save(Counting(), torch.zeros(2, 4))
    done = lowtide("train", model, "--input", "2x4", "--budget", "1GiB", "--verify", status=1)
    assert "first in the loss in step 1" in done.stderr
    assert "identical" not in done.stdout


def test_verify_compares_with_swapping_where_plain_pytorch_does_not_fit(
    lowtide, mlp, device, tmp_path
):
    data = ["--input", "4096x16", "--deterministic"]
    lowtide("profile", mlp, *data, "-o", tmp_path / "profile.json")
    plan = tmp_path / "plan.json"
    lowtide("plan", tmp_path / "profile.json", "--budget", "100%", "-o", plan)
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"unplanned_peak_bytes": 2**45}))

    result = lowtide.json("train", mlp, *data, "--plan", plan, "--verify")

    assert result["baseline"] == "swap"
    assert result["identical"]
    assert result["baseline_peak_bytes"] < result["peak_bytes"]


def test_a_script_saved_in_eval_mode_trains_in_training_mode(lowtide, save, tmp_path):
    lowtide.train(save(nn.BatchNorm1d(4).eval()), "--input", "8x4", "-o", tmp_path / "out.pt")
    trained = torch.jit.load(tmp_path / "out.pt")
    assert trained.num_batches_tracked == 5
    assert not trained.training


def test_text_has_a_table_of_before_and_after(lowtide, mlp, tmp_path):
    swap = tmp_path / "swap"
    swap.mkdir()
    flags = ["--budget", 1, "gb", "--swap-dir", swap, "--verify", "--deterministic"]
    text = lowtide("train", mlp, "--input", "64x16", *flags).stdout
    for words in ("before", "after", "peak memory", "step time", "identical", "954 MiB"):
        assert words in text
    assert not any(swap.iterdir())
