"""Models that are tiny but deep, so that activations dominate, and the usual loop to train them."""

import torch
from torch import nn

from device import DEVICE, SCALE

WIDTH = 32
ROWS = 512
VOCABULARY = 64
# Enough for a step that measures, one that finds optimizer state, and two that follow a plan.
STEPS = 4


class Block(nn.Module):
    """A residual block with what makes a rerun hard: a random op and running statistics."""

    def __init__(self, middle=None):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.middle = middle or nn.GELU()
        self.dropout = nn.Dropout(0.1)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.dropout(self.middle(self.up(self.norm(x)))))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def net(block=Block, depth=10):
    return nn.Sequential(*(block() for _ in range(depth))).to(DEVICE)


def net_around(function):
    """A net with `function` as the activation of each block."""
    return net(lambda: Block(Apply(function)))


def batch(rows=ROWS):
    return torch.randn(rows * SCALE, WIDTH, device=DEVICE)


def tokens(length=64, rows=4):
    return torch.randint(1, VOCABULARY, (rows * SCALE, length), device=DEVICE)


def loss_of(output):
    return output.float().square().mean()


def loss_with_ballast(model):
    """When forward is done, it needs much of what a `net` has saved again."""
    output = model(batch())
    return loss_of(output) + output.detach().repeat(1, 56).max()


def adamw(*models):
    return torch.optim.AdamW([p for m in models for p in m.parameters() if p.requires_grad], 1e-3)


def train(run, model, forward=None, steps=STEPS):
    """Trains an already limited model on the loss that `forward` returns."""
    optimizer = adamw(model)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = forward() if forward else loss_of(model(batch()))
        loss.backward()
        optimizer.step()
        run.end_step(model, loss=loss)


def simple(run):
    train(run, run.limit(net()))


def llama(layers=8, **options):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=1,
        pad_token_id=0,
        **{"use_cache": False, **options},
    )
    return transformers.LlamaForCausalLM(config).to(DEVICE)


def language_loss(model, length=64):
    ids = tokens(length)
    return model(input_ids=ids, labels=ids).loss
