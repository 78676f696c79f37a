"""Times ops of random shapes, as a data set for `lowtide cost`.

It writes op_latency.csv, a row at a time. Times are the device's alone, as in a profile: the calls
are queued behind idle work, so that launching them does not count.
"""

import argparse
import csv
import math
import random
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

SIZE = "full"
aten = torch.ops.aten
Call = Callable[[], object]
Case = tuple[str, list[int], Call]

DTYPES = {"bfloat16": 9, "float16": 6, "float32": 4, "tf32": 1}  # With their weights.
SAMPLE_SECONDS = 300e-6  # A short op is repeated for about this long.
CYCLES_PER_SECOND = 2e9

# A function for each op on rows x columns. The tensors are alike, and `w` is one row of them.
ROW_OPS: dict[str, Callable[[Tensor, Tensor, Tensor], Call]] = {
    "add": lambda x, y, w: partial(torch.add, x, y),
    "mul": lambda x, y, w: partial(torch.mul, x, y),
    "div": lambda x, y, w: partial(torch.div, x, y),
    "add_scalar": lambda x, y, w: partial(torch.add, x, 0.5),
    "mul_scalar": lambda x, y, w: partial(torch.mul, x, 0.5),
    "pow_scalar": lambda x, y, w: partial(torch.pow, x, 3),
    "broadcast": lambda x, y, w: partial(torch.mul, x, w),
    "relu": lambda x, y, w: partial(torch.relu, x),
    "gelu": lambda x, y, w: partial(functional.gelu, x),
    "tanh": lambda x, y, w: partial(torch.tanh, x),
    "silu": lambda x, y, w: partial(functional.silu, x),
    "gelu_backward": lambda x, y, w: partial(aten.gelu_backward, x, y),
    "dropout": lambda x, y, w: partial(torch.native_dropout, x, 0.1, True),
    "cast": lambda x, y, w: partial(x.to, torch.float32 if x.itemsize == 2 else torch.bfloat16),
    "copy": lambda x, y, w: x.view(8, -1, x.shape[1]).transpose(0, 1).contiguous,
    "fill": lambda x, y, w: partial(torch.zeros_like, x),
    "sum": lambda x, y, w: partial(x.sum, random.randrange(2)),
    "softmax": lambda x, y, w: partial(torch.softmax, x, 1),
    "softmax_backward": lambda x, y, w: partial(aten._softmax_backward_data, x, y, 1, x.dtype),
    "layer_norm": lambda x, y, w: partial(functional.layer_norm, x, w.shape, w, w),
    "layer_norm_backward": lambda x, y, w: backward(
        lambda x, w, b: functional.layer_norm(x, w.shape, w, b), x, w, w
    ),
    "batch_norm": lambda x, y, w: partial(batch_norm, x, w, w),
    "batch_norm_backward": lambda x, y, w: backward(batch_norm, x, w, w),
}


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    images = x.view(-1, 4, 2, x.shape[1]).permute(0, 3, 1, 2)
    return functional.batch_norm(images, None, None, weight, bias, training=True)


def backward(forward: Callable[..., Tensor], *tensors: Tensor) -> Call:
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = forward(*leaves)
    return partial(torch.autograd.grad, output, leaves, output.detach(), retain_graph=True)


def size(low: int, high: int, multiple: int = 1) -> int:
    """Evenly spread in log space."""
    drawn = math.exp(random.uniform(math.log(low), math.log(high)))
    return max(round(drawn / multiple), 1) * multiple


def width(low: int, high: int) -> int:
    """Mostly aligned, as layers are."""
    return size(low, high, random.choices([64, 32, 8, 1], [12, 3, 4, 1])[0])


class Cases:
    """Draws ops. Each method gives None for a shape that is too large."""

    def __init__(self, device: str) -> None:
        self.most_elements = 2**28 if device != "cpu" else 2**18
        # Random numbers, as a GPU multiplies zeros faster. Cutting tensors from a pool is free.
        pool = torch.randn(3, self.most_elements, device=device)
        self.pools = {"float32": pool, "tf32": pool}
        self.pools |= {"bfloat16": pool.bfloat16(), "float16": pool.half()}
        self.dtype = "float32"

    def fits(self, flops: float, *shapes: list[int]) -> bool:
        most_flops = self.most_elements * (400 if self.dtype == "float32" else 4000)
        return flops <= most_flops and all(math.prod(s) <= self.most_elements for s in shapes)

    def tensors(self, *shapes: list[int]) -> list[Tensor]:
        pool = self.pools[self.dtype]
        return [pool[i, : math.prod(shape)].view(shape) for i, shape in enumerate(shapes)]

    def linear(self) -> Case | None:
        rows, inputs, outputs = size(16, 600_000, 8), width(32, 16384), width(32, 65536)
        shapes = [outputs], [rows, inputs], [outputs, inputs]
        if not self.fits(2 * rows * inputs * outputs, *shapes, [rows, outputs]):
            return None
        bias, x, weight = self.tensors(*shapes)
        return "linear", [rows, inputs, outputs], partial(torch.addmm, bias, x, weight.t())

    def bmm(self) -> Case | None:
        if random.random() < 0.5:
            b, (m, n, k) = size(2, 40_000), (width(16, 2048) for _ in range(3))
        else:  # A linear layer's gradients: the long side is kept, or summed over.
            b, m, n, k = 1, size(64, 600_000, 8), width(32, 16384), width(32, 16384)
            m, n = random.sample([m, n], 2)
        if not self.fits(2 * b * m * n * k, [b, m, n], [b, n, k], [b, m, k]):
            return None
        x, y = self.tensors([b, m, n], [b, n, k])
        if b == 1 and n > m:
            x = x.view(b, n, m).mT
        return "bmm", [b, m, n, k], partial(torch.bmm, x, y)

    def conv2d(self) -> Case | None:
        batch, side = size(4, 768), size(6, 256)
        inputs, outputs = size(16, 2048, 16), size(16, 2048, 16)
        kernel, stride = random.choice([1, 1, 3, 3, 3, 5]), random.choice([1, 1, 1, 2])
        shapes = [batch, side, side, inputs], [outputs, kernel, kernel, inputs]
        result = [batch, side // stride, side // stride, outputs]
        if not self.fits(4 * math.prod(result) * inputs * kernel**2, *shapes, result):
            return None
        x, weight = (tensor.permute(0, 3, 1, 2) for tensor in self.tensors(*shapes))
        forward = partial(functional.conv2d, stride=stride, padding=kernel // 2)
        shape = [batch, inputs, outputs, side, kernel, stride, kernel // 2]
        if random.random() < 0.5:
            return "conv2d", shape, partial(forward, x, weight)
        return "conv2d_backward", shape, backward(forward, x, weight)

    def attention(self) -> Case | None:
        batch, heads, length = size(1, 256), size(2, 40), size(64, 8192, 16)
        head, causal = random.choice([32, 64, 64, 128]), random.random() < 0.5
        shape = [batch, length, heads, head]
        if not self.fits(10 * math.prod(shape) * length, shape):
            return None
        q, k, v = (tensor.transpose(1, 2) for tensor in self.tensors(shape, shape, shape))
        forward = partial(functional.scaled_dot_product_attention, is_causal=causal)
        shape = [batch, heads, length, length, head, int(causal)]
        if random.random() < 0.5:
            return "attention", shape, partial(forward, q, k, v)
        return "attention_backward", shape, backward(forward, q, k, v)

    def rows(self) -> Case | None:
        columns = width(32, random.choice([4096, 4096, 65536]))
        least = self.most_elements // random.choice([2**7, 2**16])
        shape = [max(size(least, self.most_elements) // columns // 8, 2) * 8, columns]
        if not self.fits(0, shape):
            return None
        op = random.choice(list(ROW_OPS))
        return op, shape, ROW_OPS[op](*self.tensors(shape, shape, [columns]))


def device_seconds(call: Call, device: str) -> float:
    call()
    began = time.perf_counter()
    call()
    launch_seconds = time.perf_counter() - began
    if device == "cpu":
        return launch_seconds

    def sample(repeats: int) -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int((100e-6 + 2 * repeats * launch_seconds) * CYCLES_PER_SECOND))
        start.record()
        for _ in range(repeats):
            call()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3 / repeats

    once = sample(1)
    return min(once, sample(max(1, min(int(SAMPLE_SECONDS / once), 10))))


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=30, help="how long to go on")
    parser.add_argument("--seed", type=int, default=0)


def run(args: argparse.Namespace) -> None:
    deadline = time.monotonic() + args.seconds
    random.seed(args.seed)
    name = "cpu" if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    cases = Cases(args.device)
    # Shares of the time, not of the rows: cuDNN takes long to prepare for each new shape.
    shares = {cases.rows: 6, cases.linear: 2, cases.bmm: 3, cases.conv2d: 5, cases.attention: 3}
    spent = dict.fromkeys(shares, 0.0)
    counts: Counter[str] = Counter()
    # Its attention compiles a kernel for each shape, which would leave time for a handful.
    torch.backends.cuda.enable_cudnn_sdp(False)

    with (args.output / "op_latency.csv").open("w", buffering=1) as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["device", "op", "dtype", "shape", "milliseconds", "timing"])
        while (began := time.monotonic()) < deadline:
            draw = min(shares, key=lambda family: spent[family] / shares[family])
            cases.dtype = random.choices(list(DTYPES), list(DTYPES.values()))[0]
            if cases.dtype == "tf32" and draw not in (cases.linear, cases.bmm):
                continue
            torch.set_float32_matmul_precision("high" if cases.dtype == "tf32" else "highest")
            try:
                if case := draw():
                    op, shape, call = case
                    milliseconds = f"{device_seconds(call, args.device) * 1e3:.5g}"
                    sizes = "x".join(map(str, shape))
                    table.writerow([name, op, cases.dtype, sizes, milliseconds, "device"])
                    counts[op] += 1
            except RuntimeError as error:
                counts[f"failed {draw.__name__}: {str(error)[:60]}"] += 1
            spent[draw] += time.monotonic() - began
    print(name, dict(counts))
