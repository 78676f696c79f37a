"""Points the tests, and the programs that they start, at the build in $LOWTIDE_BUILD or build/."""

import os
import sys
from pathlib import Path

BUILD = Path(os.environ.get("LOWTIDE_BUILD", Path(__file__).parents[1] / "build")).resolve()

os.environ["LOWTIDE_BUILD"] = str(BUILD)
sys.path.insert(0, str(BUILD / "python"))
for name, folder in (("PATH", BUILD), ("PYTHONPATH", BUILD / "python")):
    os.environ[name] = os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))
