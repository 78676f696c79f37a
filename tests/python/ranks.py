"""The scenarios that test_distributed.py starts under torchrun. Each rank checks its results."""

import contextlib
import datetime
import sys

import torch
from torch import distributed, nn
from torch.distributed import _functional_collectives as funcol
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from device import DEVICE, ON_GPU
from harness import MODES, assert_same, assert_within, check, execute
from heavy import BUDGET, heavy, train_heavy
from nets import WIDTH, Block, adamw, batch, loss_of, net, net_around, train


class SharedAndUnused(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = net()
        self.shared = Block()
        self.unused = nn.Linear(WIDTH, WIDTH)
        self.to(DEVICE)

    def forward(self, x):
        return self.shared(self.blocks(self.shared(x)))


def ddp_around_a_limited_model(run):
    train(run, DistributedDataParallel(run.limit(net())))


def limited_ddp_with_shared_and_unused_parameters(run):
    train(run, run.limit(DistributedDataParallel(SharedAndUnused(), find_unused_parameters=True)))


def ddp_with_accumulation(run):
    model = run.limit(DistributedDataParallel(net(), gradient_as_bucket_view=True))
    optimizer = adamw(model)
    for _ in range(3):
        optimizer.zero_grad()
        for context in (model.no_sync, contextlib.nullcontext):
            with context():
                loss_of(model(batch())).backward()
        optimizer.step()
        run.end_step(model)


def collective_in_forward(run):
    def centre(x):
        mean = x.detach().mean(0)
        distributed.all_reduce(mean)  # Writes `mean`, which its schema does not say.
        return (x - mean).sin()

    train(run, run.limit(net_around(centre)))


def functional_collective_in_forward(run):
    def mix(x):
        total = funcol.all_reduce(x.detach(), "sum", distributed.group.WORLD)
        meanwhile = x.sin().cos()  # While another thread fills `total`.
        return meanwhile * funcol.wait_tensor(total)

    train(run, run.limit(net_around(mix)))


def shard(model, units):
    mesh = init_device_mesh(DEVICE, (distributed.get_world_size(),))
    for unit in units:
        fully_shard(unit, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def limited_fsdp(run):
    model = net()
    train(run, run.limit(shard(model, model)))


def fsdp_around_a_limited_model_with_shared_and_unused_parameters(run):
    model = run.limit(SharedAndUnused())
    train(run, shard(model, [*model.blocks, model.shared]))


def paged_ddp(run):
    run.limit(None)
    train_heavy(run, DistributedDataParallel(heavy(), bucket_cap_mb=BUDGET / 8 / 2**20))


def paged_fsdp(run):
    run.limit(None)
    model = heavy()
    train_heavy(run, shard(model, model[::2]))


PAGED = {"ddp": paged_ddp, "fsdp": paged_fsdp}
SCENARIOS = {
    "ddp": [
        ddp_around_a_limited_model,
        limited_ddp_with_shared_and_unused_parameters,
        ddp_with_accumulation,
        collective_in_forward,
        functional_collective_in_forward,
    ],
    "fsdp": [limited_fsdp, fsdp_around_a_limited_model_with_shared_and_unused_parameters],
}


def on_this_rank(scenario):
    def wrapped(run):
        torch.manual_seed(distributed.get_rank())
        count_collectives = distributed.group.WORLD._get_sequence_number_for_group
        before = count_collectives()
        scenario(run)
        assert count_collectives() > before or distributed.get_world_size() == 1
        run.record(collectives=count_collectives() - before)

    return wrapped


def main(engine):
    distributed.init_process_group(
        "nccl" if ON_GPU else "gloo", timeout=datetime.timedelta(seconds=120)
    )
    failures = []
    for scenario in SCENARIOS[engine]:
        plain = execute(on_this_rank(scenario))
        for mode in MODES:
            try:
                check(on_this_rank(scenario), mode, plain)
            except AssertionError as error:  # Raised after the run, so the ranks stay in step.
                failures.append(f"{scenario.__name__}[{mode}]: {error}")
    paged = on_this_rank(PAGED[engine])
    plain, limited = execute(paged), execute(paged, BUDGET)
    distributed.destroy_process_group()
    assert plain.peak > 2 * BUDGET
    assert_same(plain, limited)
    assert_within(BUDGET, limited)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main(sys.argv[1])
