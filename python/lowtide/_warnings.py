"""Warnings that point at the user's line."""

import inspect
import warnings

_NOT_THE_USERS = {"lowtide", "torch", "contextlib", "functools"}


def warn(message: str, category: type[Warning]) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS:
            break
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
