"""Trains seeded random jobs with PyTorch capped far below their plain peaks, and prints each peak.

    scripts/mock-gpu python tests/python/sweep.py FIRST_SEED COUNT

It is a process of its own, as the cap and the allocator's settings are the process's.
"""

import gc
import json
import random
import sys
import warnings

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import lowtide

MIB = 2**20
STEPS = 5


def llama(layers, width, vocabulary):
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
    )
    return transformers.LlamaForCausalLM(config)


def language(draw):
    """With a frozen teacher, or else with generation between steps."""
    sizes = draw.randint(2, 5), draw.choice([512, 1024, 2048]), draw.choice([4096, 50257])
    model, teacher = llama(*sizes), draw.random() < 0.5 and llama(*sizes).requires_grad_(False)
    rows, length = draw.randint(1, 8), draw.choice([512, 2048])

    def loss():
        ids = torch.zeros(rows, length - draw.choice([0, 0, 8, 64]), dtype=torch.long)
        result = model(ids, labels=ids, use_cache=False)
        if teacher:
            return result.loss + F.mse_loss(result.logits, teacher(ids, use_cache=False).logits)
        with torch.no_grad():
            cache = model(ids, use_cache=True, logits_to_keep=1).past_key_values
            model(ids[:, :1], past_key_values=cache)
        return result.loss

    return model, loss


def images(draw):
    width, rows, side = draw.choice([32, 128]), draw.choice([2, 32]), draw.choice([256, 384])
    layers = [nn.Conv2d(3, width, 3)]
    for _ in range(draw.randint(2, 10)):
        layers += [nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(8, width), nn.SiLU()]
    model = nn.Sequential(*layers)
    return model, lambda: model(torch.randn(rows, 3, side, side)).square().mean()


def dense(draw):
    width, rows = draw.choice([2048, 8192]), draw.choice([64, 16384])
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(draw.randint(4, 12))))
    return model, lambda: F.cross_entropy(
        model(torch.randn(rows, width)), torch.zeros(rows, dtype=torch.long)
    )


def train(model, loss, optimizer, micro_batches=1, autocast=False, steps=STEPS):
    for _ in range(steps):
        for _ in range(micro_batches):
            with torch.device("cuda"), torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                value = loss()
            value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def job(seed, steps=STEPS):
    draw = random.Random(seed)
    with torch.device("cuda"):
        model, loss = [language, images, dense][seed % 3](draw)
    optimizer = torch.optim.AdamW(model.parameters(), fused=draw.random() < 0.5 or None)
    train(model, loss, optimizer, draw.choice([1, 1, 2]), draw.random() < 0.5, steps)


def cap(cap_bytes=None):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((cap_bytes or total) / total)


def limited(run, cap_bytes, budget):
    cap(cap_bytes)
    tide = lowtide.limit(budget, host_limit="1TiB")  # The mock never touches it.
    run()
    peak = torch.cuda.max_memory_allocated()
    gc.collect()
    tide.remove()
    return {"budget": budget, "peak": peak}


def capped(seed):
    cap()
    job(seed, steps=2)
    plain = torch.cuda.max_memory_allocated()
    share = random.Random(-seed).choice([20, 20, 10, 5, 2])
    # cuBLAS's workspaces and the allocator's pages do not shrink.
    cap_bytes = max(plain // share, 256 * MIB)
    return {"seed": seed, "plain": plain} | limited(
        lambda: job(seed), cap_bytes, cap_bytes * 92 // 100
    )


def advised():
    cap(600 * MIB)
    model = llama(6, 256, 8192).cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def make_step(rows, steps=1):
        ids = torch.zeros(rows, 256, dtype=torch.long, device="cuda")
        return lambda: train(
            model, lambda: model(ids, labels=ids, use_cache=False).loss, optimizer, steps=steps
        )

    advice = lowtide.advise(make_step, batches=(1, 2, 3))
    sizes = {"recommended": advice.best.batch, "largest": advice.largest_batch("both")}
    return [
        {name: rows} | limited(make_step(rows, STEPS), 600 * MIB, advice.budget_bytes)
        for name, rows in sizes.items()
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore", lowtide.BudgetWarning)
    first, count = map(int, sys.argv[1:])
    print(json.dumps([*advised(), *map(capped, range(first, first + count))]))
