"""Lowtide as users get it: installed outside the checkout, with no build folder on any path."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ["LOWTIDE_BUILD"])
ENVIRONMENT = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "LOWTIDE_BUILD")}
ENVIRONMENT["PATH"] = os.pathsep.join(p for p in os.get_exec_path() if Path(p) != BUILD)

LIMITED_RUN = """
import sys, torch, lowtide
assert lowtide.__file__.startswith(sys.prefix), lowtide.__file__
nn = torch.nn
model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(12)))
x = torch.randn(4096, 8)

def gradient():
    model.zero_grad()
    model(x).square().mean().backward()
    return model[0][0].weight.grad

expected = gradient()
tide = lowtide.limit(model, "50%", strict=True)
assert all(torch.equal(gradient(), expected) for _ in range(4))
assert tide.peak_bytes <= tide.profile.peak_bytes / 2
with open("/proc/self/maps") as maps:
    files = {line.split()[-1] for line in maps}
assert all(file.startswith(sys.prefix) for file in files if "liblowtide" in file), files
assert not any("libabsl_" in file for file in files), files
"""

SCRIPT = """
import torch
nn = torch.nn
model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(12)))
optimizer = torch.optim.SGD(model.parameters())
for _ in range(4):
    optimizer.zero_grad()
    model(torch.randn(4096, 8)).square().mean().backward()
    optimizer.step()
"""


def call(*command, cwd=None, **variables):
    done = subprocess.run(
        command, cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.pt"
    torch.manual_seed(0)
    # Large enough to rise above the memory that loading LibTorch takes for a moment.
    layers = [m for _ in range(64) for m in (torch.nn.Linear(64, 64), torch.nn.LayerNorm(64))]
    torch.jit.script(torch.nn.Sequential(*layers, torch.nn.Dropout(0.1))).save(path)
    return path


def check_cpp_project(prefix, command, model, folder):
    """Builds examples/cpp against `prefix`, and trains with it from a plan that `command` made."""
    source, build = shutil.copytree(ROOT / "examples" / "cpp", folder / "source"), folder / "build"
    without = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("Python", "Python3", "absl")]
    call("cmake", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}", *without)
    call("cmake", "--build", build)
    headers = next(build.rglob("train.cc.o.d")).read_text()
    assert "/absl/" not in headers
    assert "/Python.h" not in headers

    step = ["--input", "8192x64", "--optimizer", "sgd", "--device", "cpu"]
    profile = call(command, "profile", model, *step, "-o", "profile.json", "--json", cwd=folder)
    call(command, "plan", "profile.json", "--budget=50%", "-o", "half.json", cwd=folder)
    call(command, "plan", "profile.json", "--budget=100%", "-o", "whole.json", cwd=folder)

    def train(*plan):
        # The kernel's count of resident memory, with malloc told to give freed tensors back.
        measure = ["time", "--format=%M", "--output=kib"]
        losses = call(
            *measure, build / "train", model, *plan, cwd=folder, MALLOC_MMAP_THRESHOLD_="65536"
        )
        return losses.splitlines(), int((folder / "kib").read_text()) * 1024

    (plain_losses, _), (losses, half_bytes) = train(), train("half.json")
    assert len(losses) == 4
    assert losses == plain_losses
    # Both of these runs have the same code and tables resident, so they differ by their tensors.
    _, whole_bytes = train("whole.json")
    assert whole_bytes - half_bytes > 0.45 * json.loads(profile)["peak_bytes"]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """What `cmake --install` gives, moved afterwards as a package would be."""
    folder = tmp_path_factory.mktemp("install")
    call("cmake", "--install", BUILD, "--prefix", folder / "staged")
    return (folder / "staged").rename(folder / "my tools")


def test_a_cmake_project_trains_from_a_saved_plan(prefix, model, tmp_path):
    check_cpp_project(prefix, prefix / "bin" / "lowtide", model, tmp_path)


def test_find_package_refuses_another_torch(prefix, tmp_path):
    other = tmp_path / "libtorch"
    for name, text in {
        "lib/libtorch_cpu.so": "",
        "include/torch/headeronly/version.h": "#define TORCH_VERSION_MAJOR 99\n",
    }.items():
        (other / name).parent.mkdir(parents=True)
        (other / name).write_text(text)
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DTORCH_ROOT={other}"]
    with pytest.raises(AssertionError, match=r"built\s+for\s+torch\s+2\."):
        call("cmake", "-S", ROOT / "examples" / "cpp", "-B", tmp_path / "build", *options)


def test_importing_with_another_torch_names_the_fix(tmp_path):
    package = shutil.copytree(BUILD / "python" / "lowtide", tmp_path / "lowtide")
    with (package / "_build.py").open("a") as file:
        file.write('TORCH_VERSION = "2.3.4+cpu"\n')
    for module in package.glob("_core*.so"):
        module.write_text("Loading this would be the crash.")
    with pytest.raises(AssertionError) as failure:
        call(sys.executable, "-c", "import lowtide", cwd=tmp_path)
    for part in ("ImportError", "2.3.4+cpu", torch.__version__, "pip install --force-reinstall"):
        assert part in str(failure.value)


def environment_with_torch(folder):
    """A new virtual environment. Its torch is this one's, linked in to save gigabytes."""
    venv.create(folder, with_pip=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if entry.name.startswith(("pip", "lowtide")) or (packages / entry.name).exists():
            continue
        if entry.suffix == ".dist-info":  # uv takes no link for an installed package.
            shutil.copytree(entry, packages / entry.name)
        else:
            (packages / entry.name).symlink_to(entry)
    return folder / "bin", packages


def check_main_job(programs, model, folder):
    call(programs / "python", "-c", LIMITED_RUN, cwd=folder)
    (folder / "train.py").write_text(SCRIPT)
    run = [programs / "lowtide", "run", "--budget=50%", "--report=run.html", "train.py"]
    call(*run, cwd=folder)
    assert "uPlot" in (folder / "run.html").read_text()
    arguments = ["--input", "1024x64", "--budget", "50%", "--verify", "--json"]
    result = json.loads(call(programs / "lowtide", "train", model, *arguments, cwd=folder))
    assert result["identical"]
    assert result["peak_bytes"] <= result["baseline_peak_bytes"] / 2


@pytest.mark.slow
def test_a_wheel_from_the_source_package(model, tmp_path):
    call("uv", "build", "--system-certs", "--sdist", "--out-dir", tmp_path, ROOT)
    (source,) = tmp_path.glob("lowtide-*.tar.gz")
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source)
    programs, packages = environment_with_torch(tmp_path / "venv")
    call(programs / "pip", "install", "--no-index", *tmp_path.glob("lowtide-*.whl"))
    check_main_job(programs, model, tmp_path)
    check_cpp_project(packages / "lowtide", programs / "lowtide", model, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_git_url(installer, model, tmp_path):
    programs, _ = environment_with_torch(tmp_path / "venv")
    uv = ["uv", "pip", "install", "--system-certs", "--no-cache", "--python", programs / "python"]
    install = uv if installer == "uv" else [programs / "pip", "install"]
    call(*install, f"git+{ROOT.as_uri()}", cwd=tmp_path)
    check_main_job(programs, model, tmp_path)
    version = call(programs / "python", "-c", "import torch; print(torch.__version__)")
    assert version.strip() == torch.__version__
