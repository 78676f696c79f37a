"""Ops whose own tensors do not fit the budget."""

import contextlib
import functools
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
from device import DEVICE, ON_GPU
from harness import assert_same, assert_within, execute
from nets import STEPS, adamw, batch, loss_of, net
from raw import write_raw

ROWS = 4100 if ON_GPU else 520  # The last piece is shorter.
CLASSES = 8191 if ON_GPU else 509  # Rows begin at odd addresses.
LOGITS_BYTES = ROWS * CLASSES * 4
# PyTorch's backward needs three.
ROOM_FOR_TWO = int(2.4 * LOGITS_BYTES)


def classify(loss_of_logits, backward=torch.Tensor.backward, dtype=torch.float32):
    """A scenario that notes in `split` whether its last loss ran by rows."""

    def scenario(run):
        model = run.limit(nn.Linear(8, CLASSES, device=DEVICE, dtype=dtype))
        optimizer = adamw(model)
        for _ in range(STEPS + 2):  # Until steps are skimmed.
            x = torch.randn(ROWS, 8, device=DEVICE, dtype=dtype)
            target = torch.randint(CLASSES, (ROWS,), device=DEVICE)
            target[::7] = -100
            loss = loss_of_logits(model(x), target)
            backward(loss)
            optimizer.step()
            run.end_step(model, loss=loss)
            optimizer.zero_grad()
        scenario.last = run.tide and run.tide._last_step

    return scenario


def compare(scenario, budget=ROOM_FOR_TWO, **options):
    plain, limited = execute(scenario), execute(scenario, budget, **options)
    assert_same(plain, limited)
    assert_within(budget, limited)
    return plain, limited


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_loss_needs_no_more_room_than_its_logits(reduction):
    def loss(logits, target):
        return F.cross_entropy(logits, target, reduction=reduction).square().sum()

    plain, limited = compare(classify(loss), int(1.4 * LOGITS_BYTES), host_limit=0)
    assert plain.peak > 3 * LOGITS_BYTES
    assert not limited.said(lowtide.BudgetWarning)


def test_a_loss_adds_little_to_a_budget_that_cannot_be_met():
    def scenario(run):
        ballast = torch.ones(8 * ROWS, CLASSES, device=DEVICE)
        classify(F.cross_entropy)(run)
        del ballast

    assert_within(int(9.4 * LOGITS_BYTES), execute(scenario, LOGITS_BYTES, host_limit=0))


def autocast_loss(logits, target):
    with torch.autocast(DEVICE, torch.bfloat16):
        return F.cross_entropy(logits, target)


@pytest.mark.parametrize(
    "loss", [F.cross_entropy, autocast_loss, lambda x, y: F.cross_entropy(x.float(), y)]
)
def test_a_loss_of_16_bit_logits(loss):
    scenario = classify(loss, dtype=torch.bfloat16)
    compare(scenario, 2 * LOGITS_BYTES)
    assert scenario.last.split_loss
    assert scenario.last.skimmed_ops > 0 and scenario.last.spilled_bytes == 0


def read_later(logits, target):
    read_later.logits = logits.detach()
    return F.cross_entropy(logits, target)


def shared_with_another_loss(logits, target):
    return F.cross_entropy(logits, target, ignore_index=-100) + logits.logsumexp(1).mean()


def overwritten(logits, target):
    loss = F.cross_entropy(logits, target)
    logits.detach().zero_()
    return loss


def overwritten_unseen(logits, target):
    loss = F.cross_entropy(logits, target)
    write_raw(logits, torch.ones_like(logits))
    return loss


def shifted(logits, target):
    return F.cross_entropy(logits[1:], target[:-1])


def hooked(logits, target):
    logits.register_hook(lambda gradient: gradient * 3)
    return F.cross_entropy(logits, target)


@pytest.mark.parametrize(
    "loss", [shared_with_another_loss, overwritten, overwritten_unseen, shifted, hooked]
)
def test_whatever_else_becomes_of_the_logits(loss):
    scenario = classify(loss)
    compare(scenario)
    assert scenario.last.split_loss


def test_the_program_can_still_read_its_logits():
    sums = []

    def backward(loss):
        loss.backward()
        sums.append(vars(read_later).pop("logits").sum().item())

    scenario = classify(read_later, backward)
    compare(scenario, host_limit=0)
    assert scenario.last.split_loss
    assert sums[: len(sums) // 2] == sums[len(sums) // 2 :]


def test_backward_twice():
    def backward(loss):
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            loss.backward()

    compare(classify(F.cross_entropy, backward), host_limit=0)


def test_a_gradient_penalty_through_the_loss():
    def loss(logits, target):
        plain = F.cross_entropy(logits, target)
        (slope,) = torch.autograd.grad(plain, logits, create_graph=True)
        return plain + 100 * slope.square().sum()

    scenario = classify(loss)
    compare(scenario)
    assert scenario.last.split_loss


@pytest.mark.parametrize(
    "loss",
    [
        functools.partial(F.cross_entropy, label_smoothing=0.1),
        lambda x, y: F.cross_entropy(x, y, weight=torch.rand(CLASSES, device=DEVICE)),
        lambda x, y: checkpoint(F.cross_entropy, x, y, use_reentrant=False),
    ],
)
def test_other_losses_are_inside_the_budget_too(loss):
    compare(classify(loss))


@pytest.mark.skipif(ON_GPU, reason="there it ends the process's use of the device")
def test_a_class_that_does_not_exist_is_pytorchs_error():
    def loss(logits, target):
        with pytest.raises(IndexError, match=f"Target {CLASSES} is out of bounds"):
            F.cross_entropy(logits, target.clamp(min=CLASSES))
        return F.cross_entropy(logits, target)

    compare(classify(loss))


def test_activations_give_way_on_a_host_that_a_large_op_needs(tmp_path):
    model, path = net(depth=24), tmp_path / "plan.json"
    profile = lowtide.profile(lambda: loss_of(model(batch())).backward())
    lowtide.plan(profile, "40%", strategy="swap").save(path)
    plan = json.loads(path.read_text())
    path.write_text(json.dumps(plan | {"strategy": "best"}))
    budget = lowtide.Budget(plan=path, host_limit=plan["host_bytes"] * 5 // 4)
    with budget:
        loss = loss_of(model(batch()))
        torch.ones(plan["budget_bytes"] + 1, dtype=torch.uint8, device=DEVICE)
        loss.backward()
    assert budget._last_step.spilled_bytes > plan["budget_bytes"]
    assert budget.peak_bytes <= plan["budget_bytes"]


SIDE = 256 if ON_GPU else 16
LAYERS = {
    "matmul": (lambda: nn.Linear(8 * SIDE, SIDE), (256 * SIDE, 8 * SIDE)),
    "softmax": (lambda: nn.Softmax(-1), (1, 256 * SIDE, 8 * SIDE)),
    "layer norm": (lambda: nn.LayerNorm(8 * SIDE), (256 * SIDE, 8 * SIDE)),
    "convolution": (lambda: nn.Conv2d(16, 2, 3), (32, 16, 2 * SIDE, 2 * SIDE)),
    "attention": (lambda: SelfAttention(), (32, SIDE // 2, 2 * SIDE, 64)),
}


class SelfAttention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x)


def through(layer, shape, passes=4):
    def scenario(run):
        run.limit(None)
        model, scale = layer().to(DEVICE), nn.Parameter(torch.ones((), device=DEVICE))
        for _ in range(passes):
            output = model(torch.randn(shape, device=DEVICE) * scale)
            loss_of(output).backward()
            run.end_step(model, output=output, gradient=scale.grad)
        scenario.last = run.tide and run.tide._last_step

    return scenario


def half_of(shape):
    return 2 * torch.Size(shape).numel()


@pytest.mark.parametrize("kind", LAYERS)
def test_an_op_whose_input_is_twice_the_budget_runs_by_rows(kind):
    layer, shape = LAYERS[kind]
    scenario = through(layer, shape)
    compare(scenario, half_of(shape))
    # Whether a library's kernel for a piece has the bits of that for the whole is up to it.
    assert scenario.last.split_ops > 0 or kind in ("matmul", "convolution")


def test_an_op_whose_rows_depend_on_each_other_runs_whole_and_is_named():
    shape = LAYERS["layer norm"][1]
    scenario = through(lambda: nn.Softmax(0), shape)
    _, limited = compare(scenario, half_of(shape))
    assert scenario.last.split_ops == 0
    assert "ran there whole was aten::_softmax" in limited.said(lowtide.BudgetWarning)[0]


def products(make_operands, dtype):
    """Each is made from operands that are several times the budget."""

    def scenario(run):
        run.limit(None)
        for _ in range(4):
            for left, right in make_operands():
                run.record(product=left.to(dtype) @ right.to(dtype))
            run.end_step()

    assert_same(execute(scenario), execute(scenario, "1KiB"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_matmul_is_not_split_where_only_rounding_hides_another_order_of_adding(dtype):
    """Each sum's halves cancel, so all that is left of it is the trace of that order."""

    def operands():
        for rows, inner, columns in [(2, 512, 2), (16, 128, 32), (16, 512, 256), (33, 2048, 16)]:
            left = torch.randn(inner, rows, device=DEVICE)
            right = torch.randn(inner, columns, device=DEVICE)
            yield torch.cat([left, left]).T, torch.cat([right, -right])

    products(operands, dtype)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.int64], ids=str)
def test_a_matmul_of_other_numbers_than_floats_keeps_all_its_rows(dtype):
    if ON_GPU and not dtype.is_complex:
        pytest.skip("CUDA multiplies no matrices of integers")
    products(lambda: [torch.randint(9, (2, 64, 64), device=DEVICE)], dtype)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
def test_evaluation_between_steps(mode):
    def backward(loss):
        loss.backward()
        with mode():
            logits = torch.randn(2 * ROWS, CLASSES, device=DEVICE)
            losses.append(F.cross_entropy(logits, logits.argmin(1)).item())

    losses = []
    compare(classify(F.cross_entropy, backward))
    assert losses[: len(losses) // 2] == losses[len(losses) // 2 :]
