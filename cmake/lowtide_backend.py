"""The build backend: scikit-build-core, plus torch when there is none to build against."""

from typing import Any

from find_torch import find_torch
from scikit_build_core import build
from scikit_build_core.build import build_sdist, build_wheel, prepare_metadata_for_build_wheel

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    torch = [] if find_torch() else ["torch>=2.11"]
    return [*build.get_requires_for_build_wheel(config_settings), *torch]
