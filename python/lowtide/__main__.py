"""The `lowtide` command, with `run` and the models that need Python."""

import contextlib
import signal
import sys

from . import _core
from ._models import PythonModel
from ._run import run


def main() -> int:
    if sys.argv[1:2] == ["run"]:
        run(sys.argv[2:])
    # Python would act on Ctrl-C only when it next runs, which may be never.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    with contextlib.redirect_stdout(sys.stderr):  # What a model prints must not spoil --json.
        return _core.run_command(sys.argv[1:], PythonModel)


if __name__ == "__main__":
    sys.exit(main())
