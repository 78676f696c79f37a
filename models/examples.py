"""Six example models from their usual libraries, small for tests and full size for benchmarks.

    python models/examples.py resnet50 bert --size full --device cuda -o build/models

saves each as TorchScript, in training mode and with random weights, and prints its path and the
flags that `lowtide profile` and `lowtide train` need for it. `EXAMPLES[size][name]` gives the same
model to Python code.
"""

import argparse
import os
import shlex
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# torch 2.16 no longer has these in torch.jit itself.
from torch.jit._script import script
from torch.jit._trace import trace


@dataclass(frozen=True)
class Data:
    """A random tensor: standard normal, or integers below `classes`."""

    shape: tuple[int, ...]
    classes: int | None = None
    channels_last: bool = False

    def spec(self) -> str:
        text = "x".join(map(str, self.shape))
        if self.classes is not None:
            text += f":int64:0..{self.classes}"
        return text + (":channels_last" if self.channels_last else "")

    def make(self, device: str) -> Tensor:
        if self.classes is not None:
            return torch.randint(self.classes, self.shape, device=device)
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return torch.empty(self.shape, device=device, memory_format=layout).normal_()

    def with_batch(self, batch: int) -> "Data":
        return replace(self, shape=(batch, *self.shape[1:]))


@dataclass(frozen=True)
class Example:
    """A model with one input. It returns logits if there is a target, and otherwise its loss."""

    builder: Callable[[], nn.Module]
    input: Data
    target: Data | None = None
    autocast: bool = False
    scripted: bool = False  # Otherwise it is traced.

    def build(self, device: str) -> nn.Module:
        torch.manual_seed(0)
        with torch.device(device):
            model = self.builder().train()
        if self.input.channels_last:
            for weight in model.parameters():
                if weight.dim() == 4:
                    weight.data = weight.data.to(memory_format=torch.channels_last)
        return model

    def make_batch(self, device: str) -> tuple[Tensor, Tensor | None]:
        return self.input.make(device), self.target.make(device) if self.target else None

    def loss(self, model: Callable[[Tensor], Tensor], x: Tensor, target: Tensor | None) -> Tensor:
        """Forward and the loss, as the command runs them."""
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.autocast):
            output = model(x)
            return output if target is None else nn.functional.cross_entropy(output, target)

    def flags(self) -> list[str]:
        flags = ["--input", self.input.spec()]
        if self.target:
            flags += ["--target", self.target.spec()]
        return flags + (["--autocast", "bf16"] if self.autocast else [])

    def export(self, path: Path, device: str) -> None:
        model = self.build(device)
        with warnings.catch_warnings(), torch.no_grad():
            # The tracer's doubts are about sizes other than the batch's, which stay as they are.
            warnings.simplefilter("ignore")
            if self.scripted:
                module = script(model)
            else:
                sample = self.input.with_batch(2).make(device)
                module = trace(model, sample, check_trace=False)
            module.save(str(path))


class Classifier(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.model(tokens).logits
        return logits


class LanguageModel(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        loss: Tensor = self.model(tokens, labels=tokens, use_cache=False).loss
        return loss


class Recurrent(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, num_layers=6, dropout=0.1, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(tokens))
        logits = self.head(states[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


# The libraries take seconds to import, so each builder imports its own.


def resnet50(stem: int = 64, classes: int = 1000) -> nn.Module:
    """All 50 layers, with channels in proportion to those of the first."""
    from torchvision.models.resnet import Bottleneck, ResNet

    model: nn.Module = ResNet(Bottleneck, [3, 4, 6, 3], num_classes=classes)
    if stem == 64:
        return model
    # torchvision has no setting for the width of the residual path.
    narrow: Any = model
    narrow.conv1 = nn.Conv2d(3, stem, kernel_size=7, stride=2, padding=3, bias=False)
    narrow.bn1 = nn.BatchNorm2d(stem)
    narrow.inplanes = stem
    for stage, blocks in enumerate([3, 4, 6, 3]):
        layer = narrow._make_layer(Bottleneck, stem << stage, blocks, stride=min(stage + 1, 2))
        setattr(narrow, f"layer{stage + 1}", layer)
    narrow.fc = nn.Linear(narrow.inplanes, classes)
    return model


def swin(width: int, depths: list[int], heads: list[int], window: int, **more: Any) -> nn.Module:
    from torchvision.models.swin_transformer import SwinTransformer

    model: nn.Module = SwinTransformer(
        [4, 4], width, depths, heads, [window, window], stochastic_depth_prob=0.3, **more
    )
    return model


def bert(layers: int, width: int, heads: int, **more: Any) -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        **more,
    )
    return Classifier(BertForSequenceClassification(config))


def gpt2(layers: int, width: int, heads: int, **more: Any) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        n_layer=layers, n_embd=width, n_head=heads, bos_token_id=0, eos_token_id=0, **more
    )
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # It is the default too, but then comes with a warning.
    return LanguageModel(model)


def llama(layers: int, width: int, heads: int, dtype: torch.dtype, **more: Any) -> nn.Module:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        **more,
    )
    return LanguageModel(AutoModelForCausalLM.from_config(config, dtype=dtype))


EXAMPLES: dict[str, dict[str, Example]] = {
    # Activations dominate, and a step takes about a tenth of a second on one CPU core.
    "small": {
        "resnet50": Example(
            partial(resnet50, stem=8, classes=10), Data((32, 3, 64, 64)), Data((32,), 10)
        ),
        "swin": Example(
            partial(swin, 16, [2, 4], [2, 4], 4, dropout=0.1, num_classes=10),
            Data((32, 3, 32, 32)),
            Data((32,), 10),
        ),
        "bert": Example(
            partial(bert, 6, 32, 2, vocab_size=128), Data((16, 48), 128), Data((16,), 2)
        ),
        "gpt2": Example(
            partial(gpt2, 6, 32, 2, vocab_size=128, n_positions=48), Data((16, 48), 128)
        ),
        "llama": Example(
            partial(llama, 6, 32, 4, torch.float32, vocab_size=128, attention_dropout=0.1),
            Data((16, 32), 128),
        ),
        "lstm": Example(partial(Recurrent, 32, 32), Data((32, 48), 32), scripted=True),
    },
    # ResNet-50, Swin-S, BERT-large, GPT-2 medium and a Llama with a billion parameters.
    "full": {
        "resnet50": Example(
            resnet50,
            Data((512, 3, 224, 224), channels_last=True),
            Data((512,), 1000),
            autocast=True,
        ),
        "swin": Example(
            partial(swin, 96, [2, 2, 18, 2], [3, 6, 12, 24], 7),
            Data((192, 3, 224, 224)),
            Data((192,), 1000),
            autocast=True,
        ),
        "bert": Example(
            partial(bert, 24, 1024, 16), Data((48, 512), 30522), Data((48,), 2), autocast=True
        ),
        "gpt2": Example(partial(gpt2, 24, 1024, 16), Data((12, 1024), 50257), autocast=True),
        "llama": Example(
            partial(llama, 16, 2048, 32, torch.bfloat16, vocab_size=32000), Data((8, 2048), 32000)
        ),
        "lstm": Example(partial(Recurrent, 10000, 1024), Data((128, 256), 10000), scripted=True),
    },
}


def main() -> None:
    names = list(EXAMPLES["small"])
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default: {' '.join(names)}")
    parser.add_argument("--size", choices=list(EXAMPLES), default="small")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/models"), help="a folder")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in names]:
        parser.error(f"there is no example {unknown[0]!r}; choose from {', '.join(names)}")

    # The tracer reads every property of a module, and one of them complains.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    args.output.mkdir(parents=True, exist_ok=True)
    for name in args.names or names:
        example = EXAMPLES[args.size][name]
        path = args.output / f"{name}-{args.size}.pt"
        example.export(path, args.device)
        print(shlex.join([str(path), *example.flags(), "--device", args.device]), flush=True)


if __name__ == "__main__":
    main()
