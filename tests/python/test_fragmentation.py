"""PyTorch's own CUDA allocator near its cap: on the GPU under test, or else on the mock."""

from device import run_on_some_gpu


def train(settings):
    """The share of the budget that the last step uses, and the allocator's settings by then."""
    run = run_on_some_gpu("near_the_cap.py", PYTORCH_CUDA_ALLOC_CONF=settings)
    flushes = [step["flushes"] for step in run["steps"]]
    assert max(step["reserved"] for step in run["steps"]) > 0.97 * run["budget"], (
        "the cap was never in the way"
    )
    assert flushes[-2:] == [0, 0]
    assert max(step["peak"] for step in run["steps"]) <= run["budget"]
    return run["steps"][-1]["peak"] / run["budget"], run["settings"]


def test_a_run_settles_just_under_what_the_allocator_can_hold():
    share, settings = train("garbage_collection_threshold:0.999")
    assert share > 0.9
    assert settings["expandable_segments"]
    assert settings["garbage_collection_threshold"] == 0.999


def test_a_run_that_asks_for_fixed_segments_keeps_them_and_still_settles():
    _, settings = train("expandable_segments:False")
    assert not settings["expandable_segments"]


def test_random_jobs_far_over_their_caps_stay_inside_their_budgets():
    runs = run_on_some_gpu("sweep.py", "0", "9")
    assert [run for run in runs if not 0 < run["peak"] <= run["budget"]] == []
    assert max(run.get("plain", 0) / run["budget"] for run in runs) > 20
