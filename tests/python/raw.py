"""What a hand-written kernel does: it uses addresses, and no op."""

import ctypes
import functools

import torch

from device import ON_GPU


@functools.cache
def _cudart():
    return ctypes.CDLL(f"libcudart.so.{torch.version.cuda.split('.')[0]}")


def copy_raw(to, source, count):
    """Between two addresses, on the current stream."""
    if not ON_GPU:
        ctypes.memmove(to, source, count)
        return
    any_direction, stream = 4, torch.cuda.current_stream().cuda_stream
    arguments = map(ctypes.c_void_p, (to, source, count, any_direction, stream))
    assert _cudart().cudaMemcpyAsync(*arguments) == 0


def write_raw(target, source):
    copy_raw(target.data_ptr(), source.data_ptr(), target.nbytes)
