"""The models of models/examples.py, and others that only the benchmarks run."""

from functools import partial

import torch
from torch import Tensor, nn

from models.examples import EXAMPLES, Data, Example, LanguageModel

__all__ = ["FIVE", "Example", "find"]

FIVE = ["gpt2", "bert", "llama", "resnet50", "swin"]


def unet(filters: list[int]) -> nn.Module:
    """MONAI's nnU-Net, in three dimensions."""
    from monai.networks.nets import DynUNet

    strides = [1] + [2] * (len(filters) - 1)
    model: nn.Module = DynUNet(3, 1, 4, [3] * len(filters), strides, strides[1:], filters)
    return model


def t5(layers: int, width: int, heads: int, vocabulary: int) -> nn.Module:
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        vocab_size=vocabulary,
        num_layers=layers,
        d_model=width,
        d_ff=4 * width,
        d_kv=width // heads,
        num_heads=heads,
        decoder_start_token_id=0,
    )
    return LanguageModel(T5ForConditionalGeneration(config))


def mixtral(layers: int, width: int, heads: int, vocabulary: int) -> nn.Module:
    """Two of eight experts for each token."""
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(
        vocab_size=vocabulary,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=7 * width // 2,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2,
    )
    return LanguageModel(MixtralForCausalLM(config).bfloat16())


class Whisper(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, labels: int) -> None:
        from transformers import WhisperConfig, WhisperForConditionalGeneration

        super().__init__()
        sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
        both = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
        self.model = WhisperForConditionalGeneration(WhisperConfig(d_model=width, **both))
        self.labels = torch.randint(50000, (labels,))

    def forward(self, clips: Tensor) -> Tensor:
        labels = self.labels.repeat(len(clips), 1)
        loss: Tensor = self.model(clips, labels=labels, use_cache=False).loss
        return loss


def qwen_with_lora() -> nn.Module:
    from bench.oversized import qwen_1_5b

    return LanguageModel(qwen_1_5b().lm)


_MORE = {
    "small": {
        "unet": Example(
            partial(unet, [4, 8, 16]), Data((2, 1, *[16] * 3)), Data((2, *[16] * 3), 4)
        ),
        "t5": Example(partial(t5, 3, 32, 2, 128), Data((8, 48), 128)),
        "mixtral": Example(partial(mixtral, 3, 32, 2, 128), Data((8, 48), 128)),
    },
    "full": {
        "unet": Example(
            partial(unet, [32, 64, 128, 256, 320, 320]),
            Data((2, 1, *[160] * 3)),
            Data((2, *[160] * 3), 4),
            autocast=True,
        ),
        "t5": Example(partial(t5, 12, 768, 12, 32128), Data((24, 512), 32128), autocast=True),
        "mixtral": Example(partial(mixtral, 16, 1024, 16, 32000), Data((8, 2048), 32000)),
        "whisper": Example(
            partial(Whisper, 24, 1024, 16, 128), Data((16, 80, 3000)), autocast=True
        ),
        "qwen": Example(qwen_with_lora, Data((1, 1024), 151936)),
    },
}


def find(name: str, size: str) -> Example:
    known = EXAMPLES[size] | _MORE[size]
    if name not in known:
        raise SystemExit(f"There is no {size} model {name!r}. Choose from {', '.join(known)}.")
    return known[name]
