"""Models under torch.compile. Each new graph costs seconds of g++, so the tests share a few."""

import faulthandler
import json
import re
import tempfile
import threading

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import lowtide
from device import DEVICE, run_on_some_gpu
from harness import assert_same, assert_within, check, execute, same_as_plain
from heavy import BUDGET, heavy, train_heavy
from lowtide import _inductor
from nets import ROWS, WIDTH, Apply, Block, batch, loss_of, loss_with_ballast, net, train

# Two steps are measured, the next compiles, and one more is measured before the plan is final.
STEPS = 6


@pytest.fixture(autouse=True)
def scalar_code():
    """Vector code takes twice as long to compile, after a minute of probing the processor."""
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False, "compile_threads": 1}):
        yield


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def compiled_blocks(make_block=Block):
    """The norm gives the first block an input with a gradient, and so the graph of the others."""
    model = net(make_block)
    for block in model:
        block.compile(dynamic=False)
    return model.insert(0, nn.LayerNorm(WIDTH, device=DEVICE))


def keep_gradients(kept, make_model, rows=(ROWS,) * STEPS):
    """A scenario whose steps do not depend on each other, so that rounding does not add up."""

    def scenario(run):
        model = run.limit(make_model(), partition=True)
        for count in rows:
            model.zero_grad()
            loss_of(model(batch(count))).backward()
            gradients = torch.cat([p.grad.flatten() for p in model.parameters()])
            kept.append((gradients.tolist(), torch.rand((), device=DEVICE).item()))
            del gradients
            run.end_step(model)
        scenario.plan = run.tide and run.tide.plan
        if scenario.plan and run.tide.profile:
            assert "evicted" in run.tide.profile.text(scenario.plan).lower()

    return scenario


def compare(make_model, budget_of, rows=(ROWS,) * STEPS, starts_over=False, **options):
    """Another partition may round otherwise, but another dropout mask would be far off."""
    expected, actual = [], []
    plain = execute(keep_gradients(expected, make_model, rows))
    scenario = keep_gradients(actual, make_model, rows)
    limited = execute(scenario, budget_of(plain), **options)
    for (ours, our_draw), (theirs, their_draw) in zip(actual, expected, strict=True):
        torch.testing.assert_close(torch.tensor(ours), torch.tensor(theirs), rtol=1e-3, atol=1e-5)
        assert our_draw == their_draw
    assert not limited.said(lowtide.CompileWarning)
    assert bool(limited.said(lowtide.BudgetWarning)) == starts_over
    return plain, limited, scenario.plan


def partitions(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    return json.loads((tmp_path / "plan.json").read_text())["partitions"]


@same_as_plain
def test_opaque_blocks(run):
    train(run, run.limit(compiled_blocks(), partition=False))


def test_a_block_is_rerun_whole_with_its_masks_and_statistics():
    def scenario(run):
        train(run, run.limit(compiled_blocks(), partition=False), steps=STEPS)
        if run.limited:
            assert run.tide._last_step.recomputed_bytes > 0

    plain = execute(scenario)
    limited = execute(scenario, plain.half, host_limit=0)
    assert_same(plain, limited)
    assert_within(plain.half, limited)


def test_blocks_that_were_skimmed_are_evicted_when_the_step_takes_another_turn():
    def scenario(run):
        model = run.limit(compiled_blocks(), partition=False)
        train(run, model, steps=STEPS)
        if run.limited:
            assert run.tide._last_step.skimmed_ops >= 2 * (len(model) - 1)
        train(run, model, lambda: loss_with_ballast(model), steps=2)

    plain = execute(scenario)
    budget = int(1.1 * max(step.peak for step in plain.steps[:STEPS]))
    assert plain.peak > budget
    limited = execute(scenario, budget)
    assert_same(plain, limited)
    assert_within(budget, limited)


def test_another_thread_may_watch_while_blocks_are_rerun():
    """A rerun holds the runtime's lock and needs the GIL. The watcher has them the other way."""

    def watch(tide, done):
        while not done.wait(1e-4):
            peaks.append(tide.peak_bytes)

    def scenario(run):
        model, done = run.limit(compiled_blocks(), partition=False), threading.Event()
        if run.limited:
            watcher = threading.Thread(target=watch, args=(run.tide, done))
            watcher.start()
            run.cleanup.callback(watcher.join)
            run.cleanup.callback(done.set)
        train(run, model, steps=STEPS)

    peaks = []
    plain = execute(scenario)
    faulthandler.dump_traceback_later(300, exit=True)  # Nothing else ends a deadlock.
    try:
        limited = execute(scenario, plain.half, host_limit=0)
    finally:
        faulthandler.cancel_dump_traceback_later()
    assert_same(plain, limited)
    assert_within(plain.half, limited)
    assert max(peaks) > 0


class Broken(nn.Module):
    """Two graphs, the second of which writes to what an eager op has read before it."""

    def __init__(self):
        super().__init__()
        self.block = Block()
        self.block.compile(dynamic=False)

    @staticmethod
    @torch.compile(dynamic=False)
    def mix(x, scale):
        x = x.sin()
        torch._dynamo.graph_break()
        return x * scale.mul_(0.5).cos()

    def forward(self, x):
        scale = x.detach().abs()
        return self.mix(self.block(x + scale).tanh(), scale)


@same_as_plain
def test_graph_breaks_and_eager_code_between(run):
    train(run, run.limit(net(Broken), partition=False))


@same_as_plain(modes=["tiny"])
def test_checkpoints_around_compiled_blocks(run):
    def checkpointed(block):
        wrapper = Apply(lambda x: checkpoint(block, x, use_reentrant=False))
        wrapper.block = block
        return wrapper

    train(run, run.limit(nn.Sequential(*map(checkpointed, compiled_blocks()))))


def test_a_budget_block_with_two_forward_passes_and_a_late_backward():
    def scenario(run):
        budget, model = run.budget(partition=False), compiled_blocks()
        for _ in range(3):
            with budget:
                loss = loss_of(model(batch())) + loss_of(model(batch()))
            loss.backward()
            run.end_step(model, loss=loss)

    check(scenario, "tiny_no_host", execute(scenario))


def a_third_less(plain):
    return plain.peak - plain.activation_bytes // 3


def test_blocks_are_inside_the_budget_while_their_partitions_are_chosen(fresh_dynamo):
    plain, limited, _ = compare(compiled_blocks, a_third_less, host_limit=0)
    assert_within(a_third_less(plain), limited)


def unrepeatable_blocks():
    """A running sum is never rerun, so only partitions save memory, whatever times are measured."""
    return compiled_blocks(lambda: Block(Apply(lambda x: nn.functional.gelu(x.cumsum(1) / WIDTH))))


def test_blocks_get_partitions_and_a_saved_plan_compiles_only_those(tmp_path, fresh_dynamo):
    plain, limited, plan = compare(
        unrepeatable_blocks, a_third_less, starts_over=True, host_limit=0
    )
    assert limited.steps[-1].peak <= a_third_less(plain)
    chosen = partitions(plan, tmp_path)
    assert 1 <= len(chosen) <= 2
    assert chosen[0]["calls"][0] == 0 and chosen[0]["saved"] is not None
    assert sorted(call for each in chosen for call in each["calls"]) == list(range(10))

    torch.compiler.reset()
    counters.clear()
    saved = tmp_path / "plan.json"
    _, again, _ = compare(unrepeatable_blocks, a_third_less, plan=saved, host_limit=0)
    assert_within(a_third_less(plain), again)
    assert counters["aot_autograd"]["total"] == 1 + len(chosen)  # One is the plain run's.


def test_in_deterministic_mode_the_bits_are_plain_compiles(fresh_dynamo):
    def scenario(run):
        before = torch.are_deterministic_algorithms_enabled()
        run.cleanup.callback(torch.use_deterministic_algorithms, before)
        torch.use_deterministic_algorithms(True)
        train(run, run.limit(unrepeatable_blocks()), steps=STEPS)

    plain = execute(scenario)
    compiled = counters["aot_autograd"]["total"]
    assert_same(plain, execute(scenario, a_third_less(plain), host_limit=0))
    assert counters["aot_autograd"]["total"] == compiled + 1, "it compiled a second partition"


def test_compiled_blocks_whose_weights_are_paged(fresh_dynamo):
    def scenario(run):
        run.limit(None, partition=False)
        layers = heavy()
        blocks = [nn.Sequential(*layers[start : start + 4]) for start in range(0, len(layers), 4)]
        train_heavy(run, nn.Sequential(*(torch.compile(each, dynamic=False) for each in blocks)))

    limited = execute(scenario, BUDGET)
    assert_same(execute(scenario), limited)
    assert_within(BUDGET, limited)


class TwoBranches(nn.Module):
    """As in a transformer, backward needs the sum between the branches, or else its terms."""

    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + x.sin().cumsum(1)
        return x + self.down(nn.functional.gelu(self.up(self.norm(x)).cumsum(1) / WIDTH))


def test_a_partition_does_not_round_a_sum_that_plain_compile_leaves_exact(tmp_path, fresh_dynamo):
    def make_model():
        return compiled_blocks(TwoBranches).insert(0, Apply(torch.Tensor.bfloat16)).bfloat16()

    scenario = keep_gradients([], make_model)
    execute(scenario, a_third_less(execute(scenario)), host_limit=0)
    chosen = [each["saved"] for each in partitions(scenario.plan, tmp_path) if each["saved"]]
    assert chosen
    assert not any("add" in saved for saved in chosen)


def test_a_plan_with_nonsense_for_a_partition_gives_the_right_gradients(tmp_path, fresh_dynamo):
    _, _, plan = compare(compiled_blocks, lambda plain: 2 * plain.peak, rows=(ROWS,) * 2)
    (only,) = partitions(plan, tmp_path)
    assert only["saved"] is None  # With room to spare, nothing more is compiled.
    stored = json.loads((tmp_path / "plan.json").read_text())
    stored["partitions"][0]["saved"] = ["no_such_node", "tangents_1"]
    (tmp_path / "plan.json").write_text(json.dumps(stored))
    compare(compiled_blocks, lambda plain: plain.peak, (ROWS,) * 2, plan=tmp_path / "plan.json")


def whole_model():
    return torch.compile(net(depth=6), dynamic=True)


def test_a_whole_model_is_inside_the_budget_from_the_first_step(tmp_path, fresh_dynamo):
    def budget_of(plain):
        return plain.peak - 3 * plain.activation_bytes // 10

    short, long = (ROWS * 3 // 4,) * 4, (ROWS,) * 4
    plain, limited, plan = compare(whole_model, budget_of, short + long + short[:1] + long[:1])
    assert_within(budget_of(plain), limited)
    assert limited.steps[-1].peak > limited.steps[4].peak, "it stayed with its leanest partition"
    (only,) = partitions(plan, tmp_path)
    assert only["saved"] and max(only["sizes"]) == batch().shape[0]


def train_cold(compiles, folder):
    cache = tempfile.mkdtemp(dir=folder)
    run = run_on_some_gpu(
        "cold_compile.py", compiles, folder / "plan", TORCHINDUCTOR_CACHE_DIR=cache
    )
    assert max(run["shares"]) <= 1
    return run


def test_a_whole_model_leaves_room_for_new_kernels_to_be_tuned(tmp_path):
    shares = train_cold("whole", tmp_path)["shares"]
    assert shares[-1] > shares[1], "it stayed with its leanest partition"


def test_tuning_new_kernels_does_not_outdate_a_saved_plan(tmp_path):
    assert train_cold("blocks", tmp_path)["measured"]
    assert not train_cold("blocks", tmp_path)["measured"]


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = net(lambda: Apply(torch.sin), depth=1)
        self.weight = nn.Parameter(torch.ones((), device=DEVICE))

    def forward(self, x):
        return self.inner(x * self.weight)


def test_a_limit_inside_the_compiled_call_still_holds(fresh_dynamo):
    model = Outer()
    tide = lowtide.limit(model, "1GiB")
    compiled = torch.compile(model, fullgraph=True)
    for _ in range(2):
        compiled(batch()).sum().backward()
    assert "compiled_forward" in str(tide.profile)
    tide.remove()

    tide = lowtide.limit(model.inner, "1GiB")
    for _ in range(2):
        compiled(batch()).sum().backward()
    assert "compiled_forward" in str(tide.profile)
    tide.remove()


def test_the_report_shows_regions_with_their_modules(tmp_path, fresh_dynamo):
    model = compiled_blocks()
    counters.clear()
    profile = lowtide.profile(lambda: loss_of(model(batch())).backward())
    assert counters["stats"]["unique_graphs"] == 1
    profile.save(tmp_path / "profile.json")
    ops = json.loads((tmp_path / "profile.json").read_text())["ops"]
    regions = [(op["name"], op["module"]) for op in ops if op["name"].startswith("lowtide::")]
    assert regions == [
        *(("lowtide::compiled_forward", str(block)) for block in range(1, 11)),
        *(("lowtide::compiled_backward", str(block)) for block in range(10, 0, -1)),
    ]
    assert not [op for op in ops if op["name"].endswith("mm")]
    (row,) = re.findall(r"Compiled regions\n.*\n(.*)\n\n", str(profile))
    assert re.match(r" +1 to 10 +10 .* yes ", row)


def test_cuda_graphs_are_left_out_with_a_warning(fresh_dynamo):
    model = torch.compile(Outer(), mode="reduce-overhead")
    tide = lowtide.limit(model, "1GiB")
    with pytest.warns(lowtide.CompileWarning, match="CUDA graphs"):
        model(batch()).sum().backward()
    tide.remove()


def test_a_torch_that_lacks_a_private_name_is_named_and_still_trains(monkeypatch, fresh_dynamo):
    monkeypatch.setattr(_inductor, "_NAMES", (*_inductor._NAMES, "torch._inductor:gone"))
    model, x = torch.compile(Outer()), batch()
    with lowtide.Budget("1GiB"), pytest.warns(lowtide.CompileWarning, match=r"_inductor\.gone"):
        model(x).sum().backward()
    torch.testing.assert_close(model.weight.grad, (x * x.cos()).sum(), rtol=1e-3, atol=1e-2)


def test_eager_models_need_none_of_the_private_names(monkeypatch):
    for name in ("set_eval_frame", "set_code_exec_strategy"):
        monkeypatch.delattr(torch._C._dynamo.eval_frame, name)
    assert _inductor.untraced(lambda: 1)() == 1  # As importing Lowtide does.
    model = net(depth=2)
    tide = lowtide.limit(model, "1GiB")
    loss_of(model(batch())).backward()
    assert tide.plan is not None
    tide.remove()
