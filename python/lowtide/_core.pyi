from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, ClassVar, TypeVar, overload

from torch import Tensor, device, nn

from ._models import PythonModel
from ._subject import Subject

_Result = TypeVar("_Result")

class BudgetError(RuntimeError): ...

class Plan:
    @staticmethod
    def load(path: str | PathLike[str]) -> Plan: ...
    def save(self, path: str | PathLike[str]) -> None: ...
    @property
    def budget_bytes(self) -> int: ...
    @property
    def peak_bytes(self) -> int: ...
    @property
    def step_seconds(self) -> float: ...

class Profile:
    @staticmethod
    def load(path: str | PathLike[str]) -> Profile: ...
    def save(self, path: str | PathLike[str]) -> None: ...
    @property
    def peak_bytes(self) -> int: ...
    @property
    def step_seconds(self) -> float: ...
    def text(self, plan: Plan | None = None) -> str: ...
    @property
    def gradient_order(self) -> list[str]: ...
    @property
    def op_cache_hit_rate(self) -> float | None: ...
    def diff(self, after: Profile) -> str: ...
    def report(self, path: str | PathLike[str], plan: Plan | None = None) -> None: ...
    def _repr_html_(self, plan: Plan | None = None) -> str: ...

class BucketAdvice:
    @property
    def bucket_cap_mb(self) -> int: ...

class Estimate:
    batch: int
    accumulation_steps: int
    peak_bytes: int
    step_seconds: float
    throughput: float
    fits: bool

class Advice:
    best_batch: int
    best_method: str
    best: Estimate
    budget_bytes: int
    measured_batches: list[int]
    notes: list[str]
    @staticmethod
    def load(path: str | PathLike[str]) -> Advice: ...
    def save(self, path: str | PathLike[str]) -> None: ...
    def report(self, path: str | PathLike[str]) -> None: ...
    def largest_batch(self, method: str = "none") -> int: ...
    def predict(self, batch: int, method: str = "none") -> Estimate: ...
    def _repr_html_(self) -> str: ...

class Meter:
    def __init__(self, name: str) -> None: ...
    def start_iteration(self, device: str, batch: int) -> None: ...
    def finish_iteration(self) -> None: ...

class Locator:
    saw_checkpoint: bool
    def add_root(self, module: nn.Module) -> None: ...
    def take_roots(self) -> list[nn.Module]: ...

class StepStats:
    swapped_bytes: int
    recomputed_bytes: int
    unplanned_evictions: int
    unmatched_ops: int
    skimmed_ops: int
    saved_tensors: int
    saw_backward: bool

class Options:
    def __init__(
        self, budget: str, plan: Plan | None, host_limit: str, swap_dir: str, strict: bool
    ) -> None: ...
    def check(self, subject: Subject) -> None: ...

class Governor:
    leads: bool
    measuring: bool
    last_step: StepStats
    peak_bytes: int
    def __init__(self, subject: Subject, options: Options, warn: Callable[[str], None]) -> None: ...
    def begin_step(self, size: int) -> None: ...
    def end_step(self) -> None: ...
    def profile(self) -> Profile | None: ...
    def plan(self) -> Plan | None: ...

class Pass:
    FORWARD: ClassVar[Pass]
    BACKWARD: ClassVar[Pass]
    INFERENCE: ClassVar[Pass]

class Code:
    kind: Pass
    def __init__(
        self, number: int, kind: Pass, written: list[int], foreign: bool, mixed: bool
    ) -> None: ...
    def launch(
        self,
        guess_bytes: int | None,
        compiled: Callable[[list[Any]], _Result],
        arguments: Sequence[Any],
        /,
    ) -> _Result: ...

class Fusion:
    NONE: ClassVar[Fusion]
    POINTWISE: ClassVar[Fusion]
    RANDOM: ClassVar[Fusion]
    REDUCTION: ClassVar[Fusion]

class Partition:
    saved: list[int]
    saved_bytes: int
    forward_bytes: int
    backward_bytes: int
    peak_bytes: int

class Joint:
    def __init__(self, on: device, bytes_per_second: float, /) -> None: ...
    @property
    def tuning_bytes(self) -> int: ...
    def add_value(self, kind: str, dtype: str, size: int, saved: bool, stable: bool, /) -> None: ...
    def add_op(
        self,
        forward: bool,
        fusion: Fusion,
        rerunnable: bool,
        seconds: float,
        inputs: list[int],
        outputs: list[int],
        /,
    ) -> None: ...
    def weigh(self, saved: list[int] | None, /) -> Partition: ...
    def leanest(self) -> Partition: ...

class PlannedPartition:
    region: int
    calls: list[int]
    sizes: list[int]
    saved: list[str] | None
    def __init__(
        self, region: int, calls: list[int], sizes: Sequence[int], saved: Sequence[str] | None, /
    ) -> None: ...

def partitions_of(plan: Plan, /) -> list[PlannedPartition]: ...
def intercepting() -> bool: ...
def unintercepted(work: Callable[[], _Result], /) -> _Result: ...
def time_alone(on: device, work: Callable[[], object], /) -> float: ...
def profile(
    step: Callable[[], object],
    subject: Subject,
    mode: str,
    host_limit: str,
    swap_dir: str,
    ops_alone: bool,
) -> Profile: ...
def plan(profile: Profile, budget: str, strategy: str, host_limit: str) -> Plan: ...
@overload
def advise_buckets(profile: Profile, latency: str, bandwidth: str, /) -> BucketAdvice: ...
@overload
def advise_buckets(profile: Profile, seconds: dict[int, float], /) -> BucketAdvice: ...
def probe(
    step: Callable[[], object],
    subject: Subject,
    budget_bytes: int | None,
    host_limit: str,
    swap_dir: str,
) -> Profile: ...
def advise(
    measure: Callable[[int, int | None], Profile | str],
    batches: str,
    budget: str,
    fragmentation: str | None,
    global_batch: int | None,
    meters: list[Meter],
    tag: str,
) -> Advice: ...
def open_step() -> StepStats | None: ...
def mark_phase(name: str) -> None: ...
def set_owning(owning: bool) -> bool: ...
def barrier() -> None: ...
def slow_link(on: Tensor, times: float) -> None: ...
def in_backward() -> bool: ...
def run_command(
    arguments: list[str], open_model: Callable[[str, str, str], PythonModel]
) -> int: ...
