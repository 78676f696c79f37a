"""What training loops do around the forward and backward passes."""

import copy
import io
import pickle

import pytest
import torch

from device import DEVICE
from harness import same_as_plain
from nets import STEPS, adamw, batch, language_loss, llama, loss_of, net, tokens, train


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@same_as_plain
def test_autocast(run, dtype):
    model = run.limit(net())
    optimizer = adamw(model)
    # The scale starts so high that the first steps overflow and are skipped.
    scaler = torch.amp.GradScaler(
        DEVICE, init_scale=2.0**40, backoff_factor=2.0**-15, enabled=dtype == torch.float16
    )
    for _ in range(STEPS + 1):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, dtype):
            loss = loss_of(model(batch()))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        run.end_step(model, loss=loss, scale=scaler.get_scale())
    assert optimizer.state, "every step was skipped"


@same_as_plain
def test_two_forwards_share_the_weights_that_autocast_has_cast(run):
    model = run.limit(net())

    def forward():
        with torch.autocast(DEVICE, torch.bfloat16):
            return loss_of(model(batch()) - model(batch()))

    train(run, model, forward)


@same_as_plain
def test_gradient_accumulation_and_clipping(run):
    model = run.limit(net())
    optimizer = adamw(model)
    for _ in range(3):
        optimizer.zero_grad()
        for _ in range(3):
            loss = loss_of(model(batch())) / 3
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        run.end_step(model, loss=loss, norm=norm)


@pytest.mark.parametrize("kernel", ["foreach", "fused"])
@same_as_plain
def test_optimizer_state_that_appears_after_the_first_step(run, kernel):
    model = net()
    # Unused weights with gradients: their state takes a sixth of the budget when it appears.
    ballast = torch.nn.Parameter(batch().repeat(4, 1))
    ballast.grad = torch.ones_like(ballast)
    optimizer = torch.optim.AdamW([ballast, *model.parameters()], **{kernel: True})
    run.limit(model)
    for _ in range(STEPS):
        model.zero_grad(set_to_none=False)
        loss = loss_of(model(batch()))
        loss.backward()
        optimizer.step()
        run.end_step(model, loss=loss, ballast=ballast)


@same_as_plain
def test_an_optimizer_that_steps_during_backward(run):
    model = run.limit(net())

    @torch.no_grad()
    def descend(parameter):
        parameter -= 0.1 * parameter.grad
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(descend)
    for _ in range(STEPS):
        loss = loss_of(model(batch()))
        loss.backward()
        run.end_step(model, loss=loss)


@pytest.mark.parametrize("no_gradients", [torch.no_grad, torch.inference_mode])
@same_as_plain
def test_evaluation_between_steps(run, no_gradients):
    model = run.limit(net())

    def forward():
        with no_gradients():
            run.record(evaluation=model.eval()(batch(100)))
        return loss_of(model.train()(batch()))

    train(run, model, forward)


@same_as_plain
def test_generate_between_steps(run):
    model = run.limit(llama())

    def forward():
        prompt = tokens(length=5)[:2]
        run.record(text=model.eval().generate(prompt, max_new_tokens=3, do_sample=False))
        return language_loss(model.train())

    train(run, model, forward)


@same_as_plain
def test_state_dict_is_that_of_the_plain_model(run):
    model = run.limit(net())
    train(run, model, steps=2)
    state = model.state_dict()
    run.record(names=list(state), **state)
    model.load_state_dict(net().state_dict())
    train(run, model, steps=2)


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def through_pickle(model):
    twin = pickle.loads(pickle.dumps(model))
    # On a CPU, pickle takes memory from an allocator that cannot be replaced, and so not counted.
    for parameter in twin.parameters():
        parameter.data = parameter.data.clone()
    return twin


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle, through_torch_save])
@same_as_plain
def test_a_copy_uses_its_own_weights_and_the_original_stays_limited(run, duplicate):
    model = run.limit(net())
    train(run, model, steps=2)
    twin = duplicate(model)
    train(run, model, steps=2)
    loss_of(twin(batch(16))).backward()
    run.record_model(twin)
    run.record_model(model)
