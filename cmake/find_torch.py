"""Prints the folder of the torch that Lowtide is being built for, if there is one."""

import contextlib
import os
import site
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def _torch_among(folders: list[str]) -> Path | None:
    spec = PathFinder.find_spec("torch", folders)
    return Path(spec.origin).parent if spec and spec.origin else None


def _python_of_uv() -> Path | None:
    """uv builds in an environment of its own, and does not tell which one it installs into."""
    for process in _ancestors():
        with contextlib.suppress(OSError):
            if (process / "exe").resolve() != Path(os.environ["UV"]).resolve():
                continue
            for descriptor in (process / "fd").iterdir():  # It has a virtual environment locked.
                with contextlib.suppress(OSError):
                    path = descriptor.readlink()
                    if path.name == ".lock" and path.with_name("pyvenv.cfg").exists():
                        return path.parent / "bin" / "python"
    # Otherwise it is conda's or the system's, which this environment was made from.
    return Path(sys.base_prefix, "bin", "python3")


def _ancestors() -> list[Path]:
    processes = [Path("/proc/self")]
    with contextlib.suppress(OSError):
        while (parent := (processes[-1] / "stat").read_text().rpartition(")")[2].split()[1]) != "0":
            processes.append(Path("/proc", parent))
    return processes


def find_torch() -> Path | None:
    if root := os.environ.get("TORCH_ROOT"):
        return Path(root)
    # pip isolates a build by taking the user's packages off sys.path. They are still where this
    # interpreter would look for them, and the library has to match the torch among them.
    users = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    folders = [*sys.path, *users, *site.getsitepackages()]
    if "UV" in os.environ:
        listing = [str(_python_of_uv()), "-c", "import sys; print(*sys.path, sep='\\n')"]
        folders += subprocess.check_output(listing, text=True).splitlines()
    return _torch_among(folders)


if __name__ == "__main__":
    print(find_torch() or "")
