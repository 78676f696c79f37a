"""Prints the folder of the torch that Lowtide is being built for, if there is one."""

import os
import site
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def find_torch() -> Path | None:
    if root := os.environ.get("TORCH_ROOT"):
        return Path(root)
    # pip isolates a build by taking the user's packages off sys.path. They are still where this
    # interpreter would look for them, and the library has to match the torch among them.
    users = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    spec = PathFinder.find_spec("torch", [*sys.path, *users, *site.getsitepackages()])
    return Path(spec.origin).parent if spec and spec.origin else None


if __name__ == "__main__":
    print(find_torch() or "")
