"""limit, Budget, profile and plan, and what they return."""

import re

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import lowtide
from device import Counter
from harness import assert_same, assert_within, execute, same_as_plain
from nets import ROWS, STEPS, adamw, batch, loss_of, net, simple, train


@pytest.fixture(scope="module")
def plain():
    return execute(simple)


@pytest.fixture
def plan_path(plain, tmp_path):
    def scenario(run):
        simple(run)
        run.tide.plan.save(tmp_path / "plan.json")

    execute(scenario, plain.half)
    return tmp_path / "plan.json"


@same_as_plain
def test_limit(run):
    simple(run)


@pytest.mark.parametrize("optimizer_inside", [False, True])
@same_as_plain
def test_budget(run, optimizer_inside):
    model = net()
    optimizer, budget = adamw(model), run.budget()
    for _ in range(STEPS):
        optimizer.zero_grad()
        with budget:
            loss = loss_of(model(batch()))
            loss.backward()
            if optimizer_inside:
                optimizer.step()
        if not optimizer_inside:
            optimizer.step()
        run.end_step(model, loss=loss)


@same_as_plain
def test_measuring_calls_no_hook_and_takes_no_step_of_its_own(run):
    model, calls = net(), []
    model.register_forward_pre_hook(lambda *_: calls.append("model"))
    for block in model:
        block.register_forward_hook(lambda *_: calls.append("forward"))
        block.down.register_full_backward_hook(lambda *_: calls.append("backward"))
        block.up.weight.register_post_accumulate_grad_hook(lambda _: calls.append("gradient"))
    with register_optimizer_step_post_hook(lambda *_: calls.append("step")):
        train(run, run.limit(model))
    run.record(calls=calls)


def test_the_tide_reports_what_the_counter_sees(plain):
    seen = {}

    def scenario(run):
        simple(run)
        tide = run.tide
        seen.update(peak=tide.peak_bytes, plan=tide.plan.peak_bytes, free=tide.profile.peak_bytes)
        assert tide.plan.step_seconds > 0
        assert tide.profile.step_seconds > 0

    limited = execute(scenario, plain.half)
    with Counter() as counter:
        seen = {name: value - counter.start_bytes for name, value in seen.items()}
    assert 0.97 * limited.steps[-1].peak <= seen["peak"] <= 1.03 * limited.peak
    assert seen["plan"] == pytest.approx(limited.steps[-1].peak, rel=0.05)
    assert seen["plan"] <= plain.half
    assert seen["free"] == pytest.approx(plain.peak, rel=0.05)


@pytest.mark.parametrize("budget", ["auto", "500GiB", "500 gb"])
def test_a_budget_that_is_not_reached_evicts_nothing_once_measured(plain, budget):
    limited = execute(simple, budget)
    assert_same(plain, limited)
    assert limited.steps[-1].peak == pytest.approx(plain.steps[-1].peak, rel=0.01)
    assert not limited.said(lowtide.BudgetWarning)


def test_a_percentage_is_of_the_unplanned_peak(plain):
    limited = execute(simple, "50%")
    assert_same(plain, limited)
    assert_within(plain.peak // 2, limited)
    assert limited.steps[-1].peak > 0.35 * plain.peak


@pytest.mark.parametrize("budget", ["", "lots", "-1GiB", "20 parsecs", "0%", -1])
def test_a_bad_budget_is_refused_at_once(budget):
    with pytest.raises(ValueError, match=r"20GiB|50%"):
        lowtide.limit(net(), budget)
    with pytest.raises(ValueError, match=r"20GiB|50%"):
        lowtide.Budget(budget)


def test_remove_gives_the_plain_model_back(plain):
    def scenario(run):
        model = net()
        attributes = set(vars(model))
        train(run, run.limit(model))
        run.tide.remove()
        assert set(vars(model)) == attributes
        train(run, model, steps=2)

    steps = execute(scenario, plain.half).steps
    assert steps[STEPS - 1].peak <= plain.half
    assert steps[-1].peak == pytest.approx(plain.peak, rel=0.01)


def test_an_unmet_budget_warns_once_with_the_numbers_and_goes_low(plain):
    limited = execute(simple, "1KiB")
    (text,) = limited.said(lowtide.BudgetWarning)
    assert len(re.findall(r"[\d.]+ ?[KMG]iB", text)) >= 2
    assert limited.peak < 0.35 * plain.peak


def test_an_unmet_budget_raises_if_strict():
    with pytest.raises(lowtide.BudgetError, match="KiB"):
        execute(simple, "1KiB", strict=True)


def test_strict_is_silent_when_the_budget_is_met(plain):
    assert_same(plain, execute(simple, plain.half, strict=True))


@pytest.mark.parametrize("load", [str, lambda path: path, lambda path: lowtide.Plan.load(path)])
def test_a_saved_plan_skips_the_measuring(plain, plan_path, load):
    def scenario(run):
        simple(run)
        assert run.tide.profile is None

    limited = execute(scenario, plain.half, plan=load(plan_path))
    assert_same(plain, limited)
    assert_within(plain.half, limited)


def test_a_plan_for_a_smaller_batch_is_only_advice(plan_path):
    def scenario(run):
        model = run.limit(net())
        train(run, model, lambda: loss_of(model(batch(2 * ROWS))))

    plain = execute(scenario)
    limited = execute(scenario, plain.half, plan=plan_path)
    assert_same(plain, limited)
    assert_within(plain.half, limited)


def test_a_plan_for_another_model_is_refused(plan_path):
    with pytest.raises((ValueError, RuntimeError), match="model"):
        execute(lambda run: train(run, run.limit(net(depth=3))), "1GiB", plan=plan_path)


def test_data_parallel_is_refused():
    with pytest.raises(TypeError, match="DistributedDataParallel"):
        lowtide.limit(torch.nn.DataParallel(net(depth=1)), "1GiB")


def test_a_damaged_plan_is_refused(plan_path):
    plan_path.write_bytes(plan_path.read_bytes()[:100])
    with pytest.raises((ValueError, RuntimeError), match=r"plan\.json"):
        lowtide.limit(net(), "1GiB", plan=plan_path)


def test_a_profile_gives_a_plan_that_a_budget_follows(tmp_path):
    model, x = net(), batch()

    def step():
        model.zero_grad()
        loss_of(model(x)).backward()

    lowtide.profile(step).save(tmp_path / "profile.json")
    profile = lowtide.Profile.load(tmp_path / "profile.json")
    lowtide.plan(profile, "50%").save(tmp_path / "plan.json")
    plan = lowtide.Plan.load(tmp_path / "plan.json")
    assert 0 < plan.peak_bytes <= profile.peak_bytes / 2
    assert plan.step_seconds > 0

    budget = lowtide.Budget(profile.peak_bytes // 2, plan=plan, strict=True)
    with Counter() as counter:
        step()
        counter.lap()
        with budget:
            step()
        counter.lap()
    unplanned, planned = (lap.peak for lap in counter.laps)
    assert planned < 0.51 * unplanned
    assert budget.peak_bytes == pytest.approx(plan.peak_bytes, rel=0.03)

    with pytest.raises(lowtide.BudgetError, match="KiB"):
        lowtide.plan(profile, "1KiB")


def test_limits_and_plans_print_their_figures(tmp_path):
    model = net()
    tide = lowtide.limit(model, "50%")
    assert repr(tide) == "<Limit, with no step measured yet>"
    for _ in range(3):
        loss_of(model(batch())).backward()
    assert re.fullmatch(r"<Limit of [\d.]+ \wiB, peak [\d.]+ \wiB>", repr(tide))
    assert re.search(r"adds \d+% to a step's time. With [\d.]+ \wiB it would add \d+%", str(tide))
    assert repr(tide.plan).startswith("<Plan for ")
    tide.plan.save(tmp_path / "plan.json")
    assert tide.profile.text(tmp_path / "plan.json") == tide.profile.text(tide.plan)
    tide.remove()


def test_a_limited_model_can_be_profiled_and_advised_on():
    model = net()

    def make_step(rows):
        return lambda: loss_of(model(batch(rows))).backward()

    expected = lowtide.profile(make_step(512)).peak_bytes
    tide = lowtide.limit(model, "50%")
    make_step(512)()
    assert lowtide.profile(make_step(512)).peak_bytes == pytest.approx(expected, rel=0.05)
    advice = lowtide.advise(make_step, batches=range(128, 1025, 128), budget="1GiB")
    assert advice.predict(512).peak_bytes == pytest.approx(expected, rel=0.05)
    for _ in range(2):
        make_step(512)()
    assert tide.plan.budget_bytes < 0.6 * expected
    tide.remove()


@pytest.mark.parametrize("name", lowtide.__all__)
def test_every_public_name_has_help(name):
    assert getattr(lowtide, name).__doc__
