"""Uses of autograd beyond one forward and one backward."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from device import DEVICE, SCALE
from harness import same_as_plain
from nets import STEPS, WIDTH, Block, adamw, batch, loss_of, net, train


@same_as_plain
def test_two_forwards_before_one_backward(run):
    model = run.limit(net())

    def contrast():
        x = batch()
        return -functional.cosine_similarity(model(x), model(x + 0.1 * batch())).mean()

    train(run, model, contrast)


@same_as_plain
def test_two_limited_models_in_a_gan(run):
    generator, critic = run.limit(net()), run.limit(net())
    generator_optimizer, critic_optimizer = adamw(generator), adamw(critic)
    for _ in range(STEPS):
        fake = generator(batch())
        critic_optimizer.zero_grad()
        critic_loss = loss_of(critic(batch()) - 1) + loss_of(critic(fake.detach()))
        critic_loss.backward()
        critic_optimizer.step()

        generator_optimizer.zero_grad()
        generator_loss = loss_of(critic(fake) - 1)
        generator_loss.backward()
        generator_optimizer.step()
        run.end_step(generator, critic, critic_loss=critic_loss, generator_loss=generator_loss)


@same_as_plain
def test_two_limited_models_one_after_the_other(run):
    first, second = run.limit(net()), run.limit(net())
    for model in (first, second, first):
        train(run, model, steps=2)


@same_as_plain
def test_retain_graph(run):
    model = run.limit(net())

    def forward():
        output = model(batch())
        output.abs().mean().backward(retain_graph=True)
        return loss_of(output)

    train(run, model, forward)


@same_as_plain
def test_a_second_backward_without_retain_graph_raises(run):
    model = run.limit(net())
    for _ in range(STEPS):
        loss = loss_of(model(batch()))
        loss.backward()
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            loss.backward()
        run.end_step(model, loss=loss)


@same_as_plain
def test_autograd_grad(run):
    model = run.limit(net())
    for _ in range(STEPS):
        x = batch().requires_grad_()
        gradients = torch.autograd.grad(loss_of(model(x)), [x, *model[5].parameters()])
        run.end_step(model, **{f"gradient {i}": g for i, g in enumerate(gradients)})


def gradient_penalty(model):
    x = batch().requires_grad_()
    score = model(x).mean(1)
    (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
    return score.mean() + (slope.norm(dim=1) - 1).square().mean()


@same_as_plain
def test_double_backward_under_limit(run):
    model = run.limit(net())
    train(run, model, lambda: gradient_penalty(model))


@same_as_plain
def test_double_backward_under_a_budget(run):
    model = net()
    optimizer, budget = adamw(model), run.budget()
    for _ in range(STEPS):
        optimizer.zero_grad()
        with budget:
            loss = gradient_penalty(model)
            loss.backward()
        optimizer.step()
        run.record(loss=loss)
        del loss  # It holds the parts of the first graph that the second backward did not reach.
        run.end_step(model)


@same_as_plain
def test_a_forward_never_followed_by_backward(run):
    model = run.limit(net())

    def forward():
        run.record(unused=model(batch()))
        return loss_of(model(batch()))

    train(run, model, forward)


# A Budget guards its block, and here the peak comes after that.
@same_as_plain(saves=False)
def test_a_backward_after_the_budget_has_closed(run):
    model, budget = net(), run.budget()

    def forward():
        with budget:
            return loss_of(model(batch()))

    train(run, model, forward)


@same_as_plain
def test_a_backward_after_remove(run):
    model = run.limit(net())
    train(run, model, steps=3)
    loss = loss_of(model(batch()))
    if run.limited:
        run.tide.remove()
    loss.backward()
    run.end_step(model, loss=loss)


@same_as_plain
def test_function_transforms_between_steps(run):
    model = run.limit(net())

    def forward():
        run.record(slope=torch.func.grad(lambda x: x.sin().sum())(batch(4)))
        return loss_of(model(batch()))

    train(run, model, forward)


@same_as_plain
def test_a_block_shared_by_all_layers(run):
    block = Block()
    train(run, run.limit(net(lambda: block)))


class Recurrent(nn.LSTM):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return x + super().forward(x)[0]


@same_as_plain
def test_lstm(run):
    model = run.limit(net(Recurrent, depth=12))
    train(run, model, lambda: loss_of(model(torch.randn(32, 16 * SCALE, WIDTH, device=DEVICE))))
