"""Runs jobs as processes that compile side by side, and have the device to themselves otherwise."""

import contextlib
import fcntl
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bench.measure import GIB, Result

Name = tuple[str, str]

# A job gives up its turn to compile only if that leaves the next one this much of the device.
_ROOM_BYTES = 38 * GIB
_OWN_CORES = 2  # For the job whose turn it is, on a machine with several times as many.
_COMPILE_THREADS = 4


@dataclass(frozen=True)
class Job:
    name: Name
    work: Callable[["Turn"], Result]
    result: Path
    needs: list[Name]
    cache: Path


class Crowd:
    """What all the processes share."""

    def __init__(self, context: Any, lock: str, at_once: int) -> None:
        self.lock = lock
        self.groups = context.RawArray("i", at_once)  # Of the running jobs; 0 for a free place.
        self.paused_seconds = context.RawValue("d")
        # No turn begins while jobs come and go: a pause would neither stop the driver from freeing
        # one's memory, nor reach one that starts later. This is the job that is done, until it has
        # gone and the next have started, and -1 before the first have.
        self.leaving = context.RawValue("i", -1)

    def signal_others(self, number: int) -> None:
        for group in set(self.groups) - {0, os.getpid()}:
            with contextlib.suppress(ProcessLookupError):
                os.kill(group, number)  # Which leads no group while it still imports.
                os.killpg(group, number)

    def replace(self, old: int, new: int) -> None:
        self.groups[list(self.groups).index(old)] = new


class Turn:
    """One job's hold on the device."""

    def __init__(self, crowd: Crowd, device: str) -> None:
        self.device = device
        self._crowd = crowd
        self._lock = os.open(crowd.lock, os.O_RDONLY)
        self._cores = sorted(os.sched_getaffinity(0))
        self._waited = 0.0
        self._compiles = 0
        self._alone = False
        self._paused_at = 0.0
        self._move_to(self._cores[_OWN_CORES:])

    def clock(self) -> float:
        """Stands still while the job is paused, or waits for its turn."""
        return float(time.perf_counter() - self._crowd.paused_seconds.value - self._waited)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Pauses the other jobs, whose compilers slow the host's launches and try kernels.

        They go on while this one compiles, as they may hold a lock in the compiler's cache.
        """
        self._alone = True
        self._pause_others()
        try:
            yield
        finally:
            self._alone = False
            self._resume_others()

    def take(self) -> None:
        start = self.clock()
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        while self._crowd.leaving.value:
            time.sleep(0.01)
        self._waited += self.clock() - start
        self._move_to(self._cores[:_OWN_CORES])

    def begin_compile(self, *_: object) -> None:
        self._compiles += 1
        if self._compiles > 1:
            return
        if self._alone:
            self._resume_others()
        self._move_to(self._cores[_OWN_CORES:])
        if self.device != "cpu":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        if self.device == "cpu" or torch.cuda.mem_get_info()[0] >= _ROOM_BYTES:
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    def end_compile(self, *_: object) -> None:
        self._compiles -= 1
        if self._compiles > 0:
            return
        self.take()
        if self._alone:
            self._pause_others()

    def _pause_others(self) -> None:
        self._paused_at = time.perf_counter()
        self._crowd.signal_others(signal.SIGSTOP)

    def _resume_others(self) -> None:
        seconds = time.perf_counter() - self._paused_at
        self._crowd.paused_seconds.value += seconds
        self._waited -= seconds  # This job's clock ran.
        self._crowd.signal_others(signal.SIGCONT)

    def _move_to(self, cores: list[int]) -> None:
        for thread in (
            Path("/proc/self/task").iterdir() if len(self._cores) > 4 * _OWN_CORES else []
        ):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(int(thread.name), cores)


def _run(job: Job, crowd: Crowd, device: str) -> None:
    from torch._inductor import async_compile, compile_fx, config

    os.setpgid(0, 0)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(job.cache)
    os.environ["TRITON_CACHE_DIR"] = str(job.cache / "triton")
    try:
        turn = Turn(crowd, device)
        config.compile_threads = 1 if device == "cpu" else _COMPILE_THREADS
        config.worker_start_method = "fork"  # Which saves each worker the import of torch.
        if device != "cpu":
            async_compile.AsyncCompile.wait_pool_ready()
            _touch(device)
        compile_graph = compile_fx.compile_fx

        def compile_off_turn(*args: Any, **kwargs: Any) -> Any:
            turn.begin_compile()
            try:
                return compile_graph(*args, **kwargs)
            finally:
                turn.end_compile()

        compile_fx.compile_fx = compile_off_turn
        torch._dynamo.on_compile_start(turn.begin_compile)
        torch._dynamo.on_compile_end(turn.end_compile)
        turn.take()
        result = job.work(turn)
        result["device"] = "CPU" if device == "cpu" else torch.cuda.get_device_name()
    except Exception as error:
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}"[:300]}
    job.result.write_text(json.dumps(result))
    crowd.leaving.value = os.getpid()
    os.killpg(0, signal.SIGKILL)  # With its compile workers, which share the lock.


def _touch(device: str) -> None:
    torch.zeros(1, device=device)


def start_method(device: str) -> Any:
    """Forking saves the imports, unless one of them has started CUDA."""

    def touch_quietly() -> None:
        with contextlib.suppress(RuntimeError):
            _touch(device)
            os._exit(0)
        os._exit(1)

    trial = multiprocessing.get_context("fork").Process(target=touch_quietly)
    trial.start()
    trial.join()
    return multiprocessing.get_context("fork" if trial.exitcode == 0 else "spawn")


def run_jobs(
    jobs: list[Job], device: str, at_once: int, seconds: float
) -> Iterator[tuple[Name, Result]]:
    """In order, as far as their needs allow. A job whose need failed is not run."""
    import torch._inductor.compile_fx  # noqa: F401  (Once, for all the processes.)

    deadline = time.monotonic() + seconds
    context = start_method(device)
    waiting = list(jobs)
    done: set[Name] = set()
    running: dict[Any, Job] = {}
    with tempfile.NamedTemporaryFile() as lock:
        crowd = Crowd(context, lock.name, at_once)
        try:
            while time.monotonic() < deadline:
                ready = [job for job in waiting if done.issuperset(job.needs)]
                for job in ready[: at_once - len(running)]:
                    waiting.remove(job)
                    job.result.unlink(missing_ok=True)
                    process = context.Process(target=_run, args=(job, crowd, device))
                    process.start()
                    running[process] = job
                    crowd.replace(0, process.pid)
                if crowd.leaving.value not in {0, *crowd.groups}:
                    crowd.leaving.value = 0
                if not running:
                    return
                multiprocessing.connection.wait([each.sentinel for each in running], timeout=0.5)
                for process in [each for each in running if not each.is_alive()]:
                    job = running.pop(process)
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    crowd.replace(process.pid, 0)
                    if job.result.exists():
                        result = json.loads(job.result.read_text())
                    else:
                        result = {"error": f"exit code {process.exitcode}"}
                        crowd.signal_others(signal.SIGCONT)  # It may have paused them.
                    if "error" not in result:
                        done.add(job.name)
                    yield job.name, result
        finally:
            for process, job in running.items():
                print("Out of time:", *job.name, flush=True)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
