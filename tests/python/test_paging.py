"""Models whose weights alone are twice the budget, with the limit set before they are made."""

import copy
import functools
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

import lowtide
from device import DEVICE, ON_GPU, run_on_some_gpu
from harness import assert_same, assert_within, execute
from heavy import BUDGET, SIDE, WEIGHT_BYTES, heavy, narrow_batch, pages, train_heavy
from nets import VOCABULARY, loss_of, train
from raw import copy_raw, write_raw


def eight_bit(weights):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(weights, 1e-3)


OPTIMIZERS = {
    "foreach": functools.partial(torch.optim.AdamW, foreach=True),
    "fused": functools.partial(torch.optim.AdamW, fused=True),
    "single": functools.partial(torch.optim.AdamW, foreach=False),
    "sgd": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    "adafactor": torch.optim.Adafactor,
    "muon": lambda weights: torch.optim.Muon([w for w in weights if w.dim() == 2], ns_steps=2),
    "8-bit": eight_bit,
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pages
def test_any_optimizer(run, optimizer):
    model = heavy()
    train_heavy(run, model, OPTIMIZERS[optimizer](model.parameters()))


@pages
def test_accumulation_clipping_a_scaler_and_an_average(run):
    model = heavy()
    average = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    )
    optimizer, scaler = OPTIMIZERS["foreach"](model.parameters()), torch.GradScaler(DEVICE)
    for step in range(6):
        for _ in range(5):
            overflow = torch.inf if step == 3 else 1
            scaler.scale(loss_of(model(narrow_batch())) * overflow).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        average.update_parameters(model)
        run.end_step(model, average, norm=norm.nan_to_num())


@pages
def test_tied_weights_and_views_of_one_storage(run):
    model = heavy()
    model[-2].weight = model[0].weight
    model[2].weight, model[4].weight = map(nn.Parameter, torch.randn(2, SIDE, SIDE, device=DEVICE))
    train_heavy(run, model)


@pages
def test_checkpointed_blocks(run):
    model = heavy()
    model.forward = functools.partial(checkpoint_sequential, [*model], 5, use_reentrant=False)
    train_heavy(run, model)


@pytest.mark.parametrize("form", ["torch", "safetensors"])
@pages
def test_saving_and_resuming(run, form, tmp_path):
    save, load = (torch.save, torch.load) if form == "torch" else (save_file, load_file)
    model = heavy()
    optimizer = torch.optim.AdamW(model.parameters())
    train_heavy(run, model, optimizer, steps=3)
    save(model.state_dict(), tmp_path / "weights")
    torch.save(optimizer.state_dict(), tmp_path / "state")
    train_heavy(run, model, optimizer, steps=1)

    model = heavy()
    optimizer = torch.optim.AdamW(model.parameters())
    model.load_state_dict(load(tmp_path / "weights"))
    optimizer.load_state_dict(torch.load(tmp_path / "state"))
    train_heavy(run, model, optimizer)


@pages
def test_a_deep_copy_trains_on_its_own(run):
    model = heavy()
    train_heavy(run, model, steps=3)
    train_heavy(run, copy.deepcopy(model))
    run.record_model(model)


@pages
def test_lora_is_trained_and_merged(run):
    import peft

    model = heavy()
    targets = [str(index) for index in range(0, len(model), 2)]
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets))
    train_heavy(run, model)
    run.record(output=model.merge_and_unload()(narrow_batch()))


def test_remove_leaves_a_working_model():
    def scenario(run):
        run.limit(None)
        model = heavy()
        optimizer = torch.optim.AdamW(model.parameters())
        train_heavy(run, model, optimizer)
        if run.limited:
            run.tide.remove()
        train_heavy(run, model, optimizer, steps=2)

    plain, limited = execute(scenario), execute(scenario, BUDGET)
    assert_same(plain, limited)
    assert limited.steps[-1].end == pytest.approx(plain.steps[-1].end, rel=0.05)


@pages
def test_a_raw_optimizer_writes_to_weights_wherever_they_are(run):
    model = heavy()
    for _ in range(5):
        loss_of(model(narrow_batch())).backward()
        for weight in model.parameters():
            write_raw(weight, weight.detach() - 0.01 * weight.grad)
        model.zero_grad()
        run.end_step(model)


@pages
def test_a_pinned_tensor_keeps_its_address(run):
    model = heavy()
    address = lowtide.pin(model[6].weight).data_ptr()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(5):
        train_heavy(run, model, optimizer, steps=1)
        halved = model[6].weight.detach() / 2
        copy_raw(address, halved.data_ptr(), halved.nbytes)


@pytest.mark.skipif(not ON_GPU, reason="only a GPU has streams")
@pages
def test_a_second_stream_reads_and_writes_weights(run):
    model, side = heavy(), torch.cuda.Stream()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(5):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side), torch.no_grad():
            for weight in model.parameters():
                torch.cuda._sleep(200_000)
                weight.mul_(0.99)
        torch.cuda.current_stream().wait_stream(side)
        train_heavy(run, model, optimizer, steps=1)


@pytest.mark.skipif(not ON_GPU, reason="only a GPU has graphs")
def test_a_cuda_graph_reads_current_weights():
    def scenario(run):
        run.limit(None)
        model, graph = heavy(), torch.cuda.CUDAGraph()
        optimizer = torch.optim.AdamW(model.parameters())
        train_heavy(run, model, optimizer, steps=3)
        with torch.cuda.graph(graph), torch.no_grad():
            total = (model[2].weight + model[-2].weight).sum(0)
        for _ in range(3):
            train_heavy(run, model, optimizer, steps=1)
            graph.replay()
            run.record(total=total)

    limited = execute(scenario, BUDGET)
    assert_same(execute(scenario), limited)
    del limited.steps[3]  # Nothing can make room during a capture.
    assert_within(BUDGET, limited)


def test_a_saved_plan_that_pages_is_followed_by_a_new_model(tmp_path):
    def scenario(run, plan=None):
        run.limit(None, plan=plan)
        model = heavy()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(6):
            loss_of(model(narrow_batch())).backward()
            optimizer.step()
            optimizer.zero_grad()
            run.end_step()
        if run.limited:
            run.tide.plan.save(tmp_path / "plan.json")
            last = run.tide._last_step
            assert last.fetched_bytes > WEIGHT_BYTES
            assert (last.unplanned_evictions, last.unmatched_ops, last.spilled_bytes) == (0, 0, 0)
        run.record_model(model)

    execute(scenario, BUDGET)
    limited = execute(functools.partial(scenario, plan=tmp_path / "plan.json"), BUDGET)
    assert_same(execute(scenario), limited)
    assert_within(BUDGET, limited)


@pytest.mark.parametrize("host_limit", [None, 0])
def test_the_budget_that_a_warning_suggests_works(host_limit):
    def scenario(run):
        train_heavy(run, run.limit(heavy()))

    (text,) = execute(scenario, "1KiB", host_limit=host_limit).said(lowtide.BudgetWarning)
    suggested = re.search(r"Raise the budget to ([\d.]+ ?\w+)", text)[1]
    assert not execute(scenario, suggested, host_limit=host_limit).said(lowtide.BudgetWarning)


def test_a_host_that_is_too_small_is_named_with_the_numbers():
    run = run_on_some_gpu("host_too_small.py")
    assert "on the host, of the 64.0 MiB that it may take there" in run["error"]
    assert re.search(r"\d\d x f32\[1024,1024\] from .*host_too_small.py:15\n", run["error"])
    assert "Raise the host limit" in run["error"]
    assert run["goes_on"]


@pytest.mark.skipif(ON_GPU, reason="only the mock's host can be made small")
def test_what_fits_the_host_gets_the_gaps_between_what_is_there():
    assert run_on_some_gpu("host_with_gaps.py")["made_mib"] == [1024, 1280, 1536]


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    import transformers

    sizes = {"hidden_size": SIDE, "intermediate_size": SIDE, "num_hidden_layers": 8}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, vocab_size=VOCABULARY)
    transformers.LlamaForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("lm"))
    return folder


@pytest.mark.parametrize("bits", [32, 4])
def test_a_pretrained_model_is_loaded_tuned_and_saved(pretrained, bits, tmp_path):
    import peft
    import transformers

    def scenario(run):
        run.limit(None)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            pretrained,
            device_map=DEVICE,
            quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True)
            if bits == 4
            else None,
        )
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
        ids = torch.randint(VOCABULARY, (1, SIDE // 4), device=DEVICE)
        train(run, model, lambda: model(input_ids=ids, labels=ids, use_cache=False).loss)
        model.merge_and_unload().save_pretrained(tmp_path)
        run.record(**load_file(tmp_path / "model.safetensors"))

    plain, limited = execute(scenario), execute(scenario, BUDGET)
    assert plain.peak > BUDGET
    assert_same(plain, limited)
    assert_within(BUDGET, limited)
