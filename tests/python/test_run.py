"""`lowtide run`, on scripts that know nothing of Lowtide."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from device import ON_GPU
from test_distributed import ON_LOOPBACK, torchrun

SCRIPTS = Path(__file__).with_name("scripts_for_run.py")
RUN = [sys.executable, "-m", "lowtide", "run"]
TRAINS = """
import torch
model = torch.nn.Linear(8, 8)
model.to("cuda" if torch.cuda.is_available() else "cpu")
for _ in range(2):
    model(torch.ones(8, device=model.weight.device)).sum().backward()
"""


def call(*words, status=0, **options):
    options.setdefault("env", os.environ | ON_LOOPBACK)
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "my script.py").write_text(text)
        return tmp_path / "my script.py"

    return write


QUICK = [("loop", 0), ("loop", 2), ("trainer", 0)]


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        pytest.param(name, ranks, marks=[] if (name, ranks) in QUICK else pytest.mark.slow)
        for name in ["loop", "trainer", "sft", "lightning", "diffusion", "vision"]
        for ranks in [0, 2]
    ],
)
def test_a_script_has_the_same_losses_at_a_third_of_its_peak(name, ranks, tmp_path):
    def command():
        return [*(torchrun(1 if ON_GPU else ranks) if ranks else [sys.executable]), SCRIPTS, name]

    plain = json.loads(call(*command()).stdout.splitlines()[-1])
    budget = plain["peak"] // 3
    done = call(*RUN, "--budget", budget, "--report", tmp_path / "run.html", *command())
    limited = json.loads(done.stdout.splitlines()[-1])
    assert limited["losses"] == plain["losses"]
    assert limited["peak"] <= budget
    assert done.stderr.count("lowtide: Measured step 1,") == 1
    assert done.stderr.count("lowtide: In the last step: ") == 1
    assert "<html" in (tmp_path / "run.html").read_text()


def test_the_script_gets_its_own_arguments_and_sitecustomize_and_gives_its_status(script, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    script("import sys, sitecustomize; print(sys.argv[1:], sitecustomize.MARK); sys.exit(7)")
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    for target in (["my script.py"], ["-m", "my script"]):
        words = ["--budget", "a b", "--", "-q", "-m", "--help"]
        done = call(
            *RUN, *target, *words, status=7, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}
        )
        assert (done.stdout, done.stderr) == (f"{words} theirs\n", "")


def test_a_script_that_fails_has_its_own_traceback_and_a_report(script, tmp_path):
    path = script(f"import lowtide, os{TRAINS}os.chdir('/')\nraise KeyError('mine')")
    done = call(*RUN, "--quiet", "--report", "run.html", path, status=1, cwd=tmp_path)
    assert done.stderr.count('  File "') == 1
    assert "KeyError: 'mine'" in done.stderr
    assert "lowtide:" not in done.stderr
    assert "<html" in (tmp_path / "run.html").read_text()


def test_a_signal_ends_the_script_as_ever(script):
    call(*RUN, script("import os; os.kill(os.getpid(), 15)"), status=-signal.SIGTERM)


def test_a_warning_points_at_the_scripts_line(script):
    path = script(TRAINS)
    assert f"{path}:6: BudgetWarning" in call(*RUN, "--budget", "0.1 kb", path).stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a script"),
        (["missing.py"], "There is no file missing.py"),
        (["--budget", "0.5", SCRIPTS], "50%"),
        (["--report", "run.pdf", SCRIPTS], "End it in .html"),
    ],
)
def test_a_mistake_is_told_before_the_script_starts(words, message):
    assert message in call(*RUN, *words, status=2).stderr


def test_a_unit_may_stand_apart_and_the_scripts_flags_stay_as_they_are(script):
    words = ["--budget", "20", "GB"]
    done = call(*RUN, "-q", *words, script("import sys; print(sys.argv[1:])"), *words)
    assert done.stdout.strip() == str(words)
