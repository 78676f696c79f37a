"""The build backend: scikit-build-core, with the libraries' sources and a torch to build for."""

import shutil
from pathlib import Path
from typing import Any

from fetch_libraries import fetch
from find_torch import find_torch
from scikit_build_core import build
from scikit_build_core.build import build_wheel, prepare_metadata_for_build_wheel

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, Any] | None
_CARRIED = Path("third_party")


def get_requires_for_build_sdist(config_settings: Settings = None) -> list[str]:
    return [] if _CARRIED.exists() else ["pip"]


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    torch = [] if find_torch() else ["torch>=2.11"]
    tools = build.get_requires_for_build_wheel(config_settings)
    return [*tools, *get_requires_for_build_sdist(), *torch]


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    """It carries the libraries, so that it builds with no network."""
    was_there = _CARRIED.exists()
    try:
        fetch(_CARRIED)
        return str(build.build_sdist(sdist_directory, config_settings))
    finally:
        if not was_there:
            shutil.rmtree(_CARRIED, ignore_errors=True)
