"""The models that only Python can open for the command: `.pt2` files and `file.py:function`."""

import contextlib
import copy
import dataclasses
import inspect
import io
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export.passes import move_to_device_pass

from . import _core
from ._hooks import install_hooks
from ._subject import NamedTensor, weights


def _tensors_in(output: object) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, Mapping | list | tuple):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(output):
        for field in dataclasses.fields(output):
            yield from _tensors_in(getattr(output, field.name))


def _split(inputs: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """A file that holds a dict gives keyword arguments."""
    return (inputs[:-1], inputs[-1]) if inputs and isinstance(inputs[-1], dict) else (inputs, {})


class _Sink(io.BytesIO):
    """Passes bytes on. torch.export.save wants a file that can seek, but writes in order."""

    def __init__(self, write: Callable[[memoryview], None]) -> None:
        super().__init__()
        self._write = write

    def write(self, data: Any) -> int:
        view = memoryview(data)
        self._write(view)
        return view.nbytes


class PythonModel:
    """Raises ValueError for what is the user's to mend."""

    def __init__(self, path: str, method: str, device: str) -> None:
        self._program: torch.export.ExportedProgram | None = None
        if path.lower().endswith(".pt2"):
            program, self._extra_files = _load_program(path)
            self._program = move_to_device_pass(program, device)
            self._module: nn.Module = self._program.module()
        else:
            self._module = _build_module(path).to(device)
        if not callable(getattr(self._module, method, None)):
            raise ValueError(f"{path} has no method {method}. Check --method.")
        self._method = method
        self.locator = _core.Locator()
        self.locator.add_root(self._module)
        install_hooks()

    def signature(self) -> str:
        return f"{self._method}{inspect.signature(getattr(self._module, self._method))}"

    def check(self, inputs: list[Any]) -> None:
        args, kwargs = _split(inputs)
        try:
            inspect.signature(getattr(self._module, self._method)).bind(*args, **kwargs)
        except TypeError as error:
            raise ValueError(
                f"The inputs do not fit {self.signature()}: {error}. "
                "Give one --input for each argument."
            ) from error

    def forward(self, inputs: list[Any]) -> list[torch.Tensor]:
        args, kwargs = _split(inputs)
        call = self._module if self._method == "forward" else getattr(self._module, self._method)
        output = call(*args, **kwargs)
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        return [loss] if isinstance(loss, torch.Tensor) else list(_tensors_in(output))

    def tensors(self) -> Iterator[NamedTensor]:
        return weights(self._module)

    def train(self) -> None:
        if self._program is None:  # An exported program's mode is fixed.
            self._module.train()

    def snapshot(self) -> tuple[list[torch.Tensor], Callable[[list[torch.Tensor]], None]]:
        """The model's tensors, and a function that takes them back once they are restored.

        A step may assign a new tensor to a buffer, so that writing to the old one is not enough.
        """
        tensors = [tensor for _, _, tensor in self.tensors()]
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        modules = list(self._module.modules())
        # A number for a tensor, which must not be kept alive once the model lets go of it.
        buffers = [
            {name: places.get(id(buffer), buffer) for name, buffer in module._buffers.items()}
            for module in modules
        ]
        extra_states = [
            (module, copy.deepcopy(module.get_extra_state()))
            for module in modules
            if type(module).set_extra_state is not nn.Module.set_extra_state
        ]

        def put_back(restored: list[torch.Tensor]) -> None:
            for module, kept in zip(modules, buffers, strict=True):
                for name in module._buffers.keys() - kept.keys():
                    delattr(module, name)
                for name, place in kept.items():
                    module._buffers[name] = restored[place] if isinstance(place, int) else place
            for module, state in extra_states:
                module.set_extra_state(copy.deepcopy(state))

        return tensors, put_back

    def save(self, write: Callable[[memoryview], None]) -> None:
        if self._program is None:
            torch.save(self._module.state_dict(), _Sink(write))
        else:
            self._program.state_dict.update(self._module.state_dict(keep_vars=True))
            torch.export.save(self._program, _Sink(write), extra_files=self._extra_files)


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise ValueError(f"{what}: {type(error).__name__}: {error}") from error


def _require_file(path: str) -> None:
    if not Path(path).is_file():
        raise ValueError(f"There is no file {path}. Check the path.")


def _load_program(path: str) -> tuple[torch.export.ExportedProgram, dict[str, Any]]:
    """The program and its extra files."""
    _require_file(path)
    extra_files = {"": ""}  # torch fills in all of them, but only if the dict is not empty.
    with _blaming(f"Cannot read {path}; write it again with torch.export.save"):
        program = torch.export.load(path, extra_files=extra_files)
    del extra_files[""]
    return program, extra_files


def _build_module(source: str) -> nn.Module:
    path, _, name = source.rpartition(":")
    if not path or not name:
        raise ValueError(
            f"Name the function that makes the model, as in {source.rstrip(':')}:build."
        )
    _require_file(path)
    sys.path.insert(0, str(Path(path).resolve().parent))  # As when it is run as a script.
    with _blaming(f"{path} failed"):
        names = runpy.run_path(path)
    if not callable(names.get(name)):
        raise ValueError(f"{path} has no function {name}. Name one that returns a torch.nn.Module.")
    with _blaming(f"{source} failed"):
        module = names[name]()
    if not isinstance(module, nn.Module):
        raise ValueError(f"{source} returned {type(module).__name__}. Return a torch.nn.Module.")
    return module
