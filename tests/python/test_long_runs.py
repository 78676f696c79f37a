"""Runs long enough to show a drift or a slow leak."""

import ctypes
import gc
import random
from pathlib import Path

import pytest
import torch

import lowtide
from device import DEVICE, ON_GPU
from harness import assert_same, assert_within, execute
from nets import ROWS, adamw, batch, loss_of, net
from trainer import train_with_trainer

MIB = 2**20


@pytest.mark.slow
def test_pretrained_gpt2_fine_tunes_at_half_its_activation_memory():
    import transformers

    name = "openai-community/gpt2"
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(name)(" ".join(text.split())).input_ids

    def passages():
        for _ in range(50):
            length = random.randrange(80, 128)
            starts = random.sample(range(len(ids) - length), 4)
            yield torch.tensor([ids[start : start + length] for start in starts])

    def scenario(run):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
        for parameter in model.parameters():  # Out of the mapped file, into counted memory.
            parameter.data = parameter.data.clone()
        # At this batch size, the embedding's gradients alone would outweigh half the activations.
        model.get_input_embeddings().requires_grad_(False)
        run.limit(model.to(DEVICE))
        train_with_trainer(run, model, passages(), record_model=False)
        run.record_model(model)
        run.result.gradient_bytes = sum(p.nbytes for p in model.parameters() if p.requires_grad)

    plain = execute(scenario)
    limited = execute(scenario, plain.half)
    losses = [loss for name, loss in plain.values if name.endswith(" loss") and loss]
    print(f"peak {plain.peak / MIB:.0f} MiB plain, {limited.peak / MIB:.0f} MiB limited;", end=" ")
    print(f"budget {plain.half / MIB:.0f} MiB; loss {losses[0]} to {losses[-1]}")
    assert len(losses) == 50
    assert sum(losses[-10:]) < sum(losses[:10])
    assert_same(plain, limited)
    assert_within(plain.half, limited)
    assert not limited.said(lowtide.BudgetWarning)


def memory_in_use(swap_dir):
    import psutil

    process = psutil.Process()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # So that what is resident is what is in use.
    files = [file for file in Path("/proc/self/fd").iterdir() if file.exists()]
    return {
        "host": process.memory_info().rss,
        "device": torch.cuda.memory_allocated() if ON_GPU else 0,
        "swap": sum(f.stat().st_size for f in files if f.readlink().is_relative_to(swap_dir)),
        "files": len(files),
    }


def test_memory_stays_flat_over_2000_steps(tmp_path):
    torch.manual_seed(0)
    rows = random.Random(0)
    model = net(depth=4)
    optimizer = adamw(model)
    tide = lowtide.limit(model, "70%", swap_dir=tmp_path)

    def run(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            loss_of(model(batch(rows.randrange(ROWS // 4, ROWS // 2)))).backward()
            optimizer.step()
        return memory_in_use(tmp_path)

    try:
        early, late = run(400), run(1600)
        assert tide.plan.peak_bytes < tide.profile.peak_bytes
    finally:
        tide.remove()
    growth = {name: late[name] - early[name] for name in early}
    print("growth from step 400 to step 2000:", growth)
    # A leak of 2 KiB a step shows on the host, and one of a single block a step on the device.
    assert growth["host"] < 3 * MIB
    assert growth["device"] < MIB // 2
    assert growth["swap"] < MIB
    assert growth["files"] <= 0
