"""Tensors that are written behind PyTorch's back, viewed oddly, or not dense."""

import ctypes

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import lowtide
from device import DEVICE, ON_GPU
from harness import same_as_plain
from nets import WIDTH, Block, batch, llama, loss_of, net, net_around, tokens, train


def write_through_pointer(target, source):
    assert target.is_contiguous() and source.is_contiguous()
    if not ON_GPU:
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
        return
    cudart = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.split('.')[0]}")
    device_to_device = 3
    error = cudart.cudaMemcpyAsync(
        ctypes.c_void_p(target.data_ptr()),
        ctypes.c_void_p(source.data_ptr()),
        ctypes.c_size_t(source.nbytes),
        device_to_device,
        ctypes.c_void_p(torch.cuda.current_stream().cuda_stream),
    )
    assert error == 0


def write_through_numpy(target, source):
    np.copyto(target.detach().numpy(), source.detach().numpy())


def write_through_data(target, source):
    """An op that the dispatcher sees, but with no change of the target's version."""
    target.data.copy_(source)


WRITERS = [write_through_pointer, write_through_data, *([] if ON_GPU else [write_through_numpy])]


class WritesOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, write):
        y = torch.zeros_like(x)
        write(y, x.tanh())
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, gradient):
        (y,) = ctx.saved_tensors
        return gradient * (1 - y * y), None


class WritesInput(WritesOutput):
    @staticmethod
    def forward(ctx, x, write):
        write(x, x.tanh())
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x


class HidesSlopeInInput(torch.autograd.Function):
    """As fused losses do: the input's memory is reused, and nothing says so."""

    @staticmethod
    def forward(ctx, x, write):
        y = x.sin()
        write(x, x.cos())
        ctx.save_for_backward(x.detach())
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


class WritesSavedInBackward(torch.autograd.Function):
    """As fused activations do: the gradient takes the place of the saved input."""

    @staticmethod
    def forward(ctx, x, write):
        ctx.write = write
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach()
        ctx.write(x, gradient * x.cos())
        return x, None


class WritesSavedViewInBackward(WritesSavedInBackward):
    """A view made in here requires grad and has no grad_fn, like a parameter."""

    @staticmethod
    def forward(ctx, x, write):
        return WritesSavedInBackward.forward(ctx, x.view(x.shape), write)


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    "function",
    [
        WritesOutput,
        WritesInput,
        HidesSlopeInInput,
        WritesSavedInBackward,
        WritesSavedViewInBackward,
    ],
)
@same_as_plain
def test_a_custom_function_with_a_raw_kernel(run, function, write):
    # The ops on each side save tensors that could be recomputed from those the kernel writes.
    model = net_around(lambda x: (x + 1).sin() + (function.apply(x, write) + 1).sin())
    train(run, run.limit(model), steps=3)


@pytest.mark.parametrize("write", WRITERS)
@same_as_plain
def test_a_raw_kernel_fills_an_empty_tensor_outside_a_custom_function(run, write):
    def gate(x):
        mask = torch.empty_like(x)
        write(mask, x.detach().sigmoid())
        return x * mask

    train(run, run.limit(net_around(gate)), steps=3)


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("read_first", [False, True])
@same_as_plain
def test_a_raw_kernel_overwrites_a_result_outside_a_custom_function(run, read_first, write):
    def activation(x):
        y = x * 2
        before = (y + 1).sin() if read_first else 0
        write(y, x.detach().tanh())
        return before + (y + 1).sin()

    train(run, run.limit(net_around(activation)))


@same_as_plain
def test_a_kv_cache_that_carries_gradients_between_chunks(run):
    model = run.limit(llama())

    def forward():
        cache, loss = None, 0
        for chunk in tokens(96).chunk(3, dim=1):
            output = model(input_ids=chunk, past_key_values=cache, use_cache=True)
            cache, loss = output.past_key_values, loss + loss_of(output.logits)
        return loss

    train(run, model, forward, steps=3)


class CachingBlock(Block):
    """Reads a preallocated cache, then overwrites it while tensors made from it are still saved."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", batch(64))

    def forward(self, x):
        y = super().forward(x * (self.cache.repeat(len(x) // len(self.cache), 1) + 1).tanh())
        self.cache[: len(self.cache) // 2] = y.detach()[: len(self.cache) // 2]
        return y


@same_as_plain
def test_a_cache_that_is_overwritten_in_place(run):
    train(run, run.limit(net(CachingBlock)))


@same_as_plain
def test_an_input_overwritten_before_backward(run):
    model = net()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)  # Saves nothing.
    run.limit(model)

    def forward():
        x = batch()
        loss = loss_of(model(x))
        x.normal_()
        return loss

    train(run, model, forward)


def in_place_on_a_view(x):
    y = x + 1
    y[:, ::2].mul_(2).relu_()
    return y.sin()


VIEWS = {
    "transposed": lambda x: x.t().sin().t(),
    "stepped": lambda x: torch.cat([x[:, 1::2].sin(), x[:, ::2].cos()], 1),
    "expanded": lambda x: x * x[:, 3:4].expand_as(x),
    "overlapping": lambda x: x + x.unfold(1, 3, 2).sin().mean((1, 2))[:, None],
    "diagonal": lambda x: x + x.view(-1, 8, 8).diagonal(1, 1, 2).sin().sum(1, keepdim=True),
    "chunked": lambda x: torch.mul(*x.chunk(2, dim=1)).repeat(1, 2),
    "conjugate": lambda x: torch.view_as_real(
        torch.view_as_complex(x.view(-1, WIDTH, 2)).conj().square()
    ).flatten(1),
    "empty": lambda x: torch.cat([x[:0].sin(), x * x[0, 0]]).tanh(),
    "written": in_place_on_a_view,
}


@pytest.mark.parametrize("view", VIEWS)
@same_as_plain
def test_saved_views(run, view):
    train(run, run.limit(net_around(VIEWS[view])), steps=3)


class Tagged(torch.Tensor):
    pass


def shuffle(x):
    """A sparse matrix with one entry in each row and column, so that no sum has an order."""
    indices = torch.arange(x.shape[1], device=DEVICE)
    return torch.sparse_coo_tensor(torch.stack([indices, indices.flip(0)]), indices / 64.0)


def through_nested(x):
    offsets = torch.tensor([0, 7, len(x)], device=DEVICE)
    # Narrow, as what is saved inside a nested tensor is left alone.
    nested = torch.nested.nested_tensor_from_jagged(x[:, :8].contiguous(), offsets)
    return x * nested.sin().values().sum(1, keepdim=True)


UNUSUAL = {
    "sparse_coo": lambda x: torch.sparse.mm(shuffle(x), x.t()).t().sin(),
    "sparse_csr": lambda x: (shuffle(x).to_sparse_csr() @ x.t().contiguous()).t().sin(),
    "nested": through_nested,
    "subclass": lambda x: x.as_subclass(Tagged).sin().as_subclass(torch.Tensor),
    "host_scalar": lambda x: (x * torch.rand(())).sin(),
    "from_numpy": lambda x: x * torch.from_numpy(np.random.rand(2 * WIDTH)).float().to(DEVICE),
    "own_generator": lambda x: (
        x * torch.rand(x.shape, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(1))
    ),
}


@pytest.mark.parametrize("kind", UNUSUAL)
@same_as_plain
def test_unusual_tensors(run, kind):
    train(run, run.limit(net_around(UNUSUAL[kind])), steps=3)


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@same_as_plain
def test_ops_inside_a_dispatch_mode_overwrite_a_source(run):
    def activation(x):
        y = x * 2
        before = (y + 1).sin()
        with PassThrough():
            y.add_(torch.rand_like(y))
        return before + (y + 1).sin()

    train(run, run.limit(net_around(activation)), steps=3)


@same_as_plain
def test_a_dispatch_mode_around_the_whole_step(run):
    with PassThrough():
        train(run, run.limit(net()), steps=3)


def test_a_step_in_which_every_tensor_is_a_wrapper_is_found_and_followed():
    def losses(model):
        weights = [TwoTensor(w, w.clone()).requires_grad_() for w in model]
        found = []
        for _ in range(4):
            x = TwoTensor(*(torch.ones(64, WIDTH, device=DEVICE) for _ in range(2)))
            for weight in weights:
                x = (x @ weight).sin()
            x.sum().backward()
            found.append(weights[0].grad.a.clone())
        return torch.stack(found)

    model = [torch.randn(WIDTH, WIDTH, device=DEVICE) for _ in range(3)]
    expected = losses(model)
    tide = lowtide.limit("1GiB")
    try:
        assert torch.equal(losses(model), expected)
        assert tide._last_step.passes == 1
    finally:
        tide.remove()


@same_as_plain
def test_sparse_gradients(run):
    model = run.limit(nn.Sequential(nn.Embedding(64, WIDTH, sparse=True), net()).to(DEVICE))
    for _ in range(3):
        model.zero_grad()
        output = model(tokens(128).flatten())
        loss = functional.smooth_l1_loss(output, batch())
        loss.backward()
        gradient, model[0].weight.grad = model[0].weight.grad, None
        run.end_step(model, loss=loss, rows=gradient._indices(), values=gradient._values())
