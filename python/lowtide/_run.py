"""`lowtide run`: becomes the user's command, with a limit waiting in each Python that it starts."""

import argparse
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path
from typing import NoReturn

from . import _core
from ._unchanged import VARIABLE

_USAGE = "lowtide run [OPTION...] (SCRIPT.py | -m MODULE | COMMAND) [ARGUMENT...]"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lowtide run",
        usage=_USAGE,
        description="Runs a training script, unchanged, inside a memory budget. "
        "COMMAND is a launcher, such as torchrun or accelerate.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--budget", default="auto", help="20GiB, 50%% of the peak, or auto (the default)")
    add("--host-limit", metavar="SIZE", help="the most to have on the host at once")
    add("--swap-dir", metavar="FOLDER", type=_path, help="where a CPU's swap file goes")
    add("--report", metavar="OUT.html", type=_path, help="write the report page for this run")
    add("-q", "--quiet", action="store_true", help="print only warnings and errors")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _path(text: str) -> str:
    """The script may change its working folder."""
    return str(Path(text).expanduser().absolute())


def _command(words: list[str], is_module: bool) -> list[str]:
    if not words:
        raise ValueError("Name a script, as in `lowtide run train.py`.")
    if is_module:
        return [sys.executable, "-m", *words]
    name, *arguments = words
    if name.lower().endswith(".py"):
        if not Path(name).is_file():
            raise ValueError(f"There is no file {name}.")
        return [sys.executable, *words]
    program = shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    if program is None:
        raise ValueError(f"'{name}' is neither a .py file nor a program on the PATH.")
    return [program, *arguments]


def _with_units_joined(arguments: list[str]) -> list[str]:
    """`--budget 20 GB`, without quotes. The script's own flags may be called the same."""
    words, at = list(arguments), 0
    while at + 2 < len(words) and words[at].startswith("-") and words[at] not in ("-m", "--"):
        is_size = words[at] in ("--budget", "--host-limit")
        if is_size and re.fullmatch(r"%|[kmgt]i?b?|b", words[at + 2], re.IGNORECASE):
            words[at + 1] += " " + words.pop(at + 2)
        at += 1 if "=" in words[at] or words[at] in ("-q", "--quiet") else 2
    return words


def run(arguments: list[str]) -> NoReturn:
    parser = _parser()
    options = vars(parser.parse_args(_with_units_joined(arguments)))
    module, words = options.pop("module"), options.pop("command")
    if module is None and words[:1] == ["--"]:
        del words[0]
    try:
        _core.check_run(
            options["budget"],
            options["host_limit"] or "",
            options["swap_dir"] or "",
            options["report"] or "",
        )
        command = _command([*(module or []), *words], is_module=module is not None)
        folders = [str(Path(__file__).resolve().parent / "_startup"), os.environ.get("PYTHONPATH")]
        added = {
            "PYTHONPATH": os.pathsep.join(filter(None, folders)),
            VARIABLE: json.dumps(options),
        }
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, which is inherited.
            signal.signal(number, signal.SIG_DFL)
        os.execve(command[0], command, os.environ | added)
    except (OSError, ValueError, RuntimeError) as error:
        parser.error(str(error))
