"""Prints, for each of a benchmark's jobs, whether others came or went while it was measured."""

import json
import sys
import time
from pathlib import Path

from bench.turns import Job, run_jobs


def work(turn):
    with turn.alone():
        before = list(turn._crowd.groups)
        time.sleep(0.2)
        return {"disturbed": list(turn._crowd.groups) != before}


folder = Path(sys.argv[1])
jobs = [Job(("job", str(n)), work, folder / f"{n}.json", [], folder) for n in range(5)]
print(json.dumps([result["disturbed"] for _, result in run_jobs(jobs, "cpu", 2, 120)]))
