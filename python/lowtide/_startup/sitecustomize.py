"""`lowtide run` puts this folder on PYTHONPATH, so that each Python process runs this as it starts.

It imports nothing of Lowtide's until the process has imported torch.
"""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


class _AfterTorch(importlib.abc.MetaPathFinder):
    """Importing lowtide imports torch, and then the end of that is what to wait for."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in ("torch", "lowtide") or self not in sys.meta_path:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_arm(module: ModuleType) -> None:
            first = self in sys.meta_path
            if first:
                sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
            execute(module)
            if first:
                _arm()

        loader.exec_module = execute_and_arm
        return spec


def _arm() -> None:
    try:
        importlib.import_module("lowtide._unchanged").arm()
    except ImportError as error:  # The script has started the Python of another environment.
        print(f"lowtide: {sys.executable} runs without a limit. {error}", file=sys.stderr)


def _give_way() -> None:
    """The installation may have a sitecustomize of its own."""
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


sys.meta_path.insert(0, _AfterTorch())
_give_way()
