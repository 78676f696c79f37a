"""Training jobs that need several times their card, each written as a user would write it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torchvision.models import VisionTransformer


class LanguageModel(nn.Module):
    """In bfloat16. Unlike the model's own loss, Liger's never holds the logits of a whole batch."""

    def __init__(
        self,
        config: Any,
        lora_rank: int = 0,
        shape: tuple[int, int] = (4, 2048),
        liger: bool = True,
        lora_dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__()
        self.shape = shape
        self.lm = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        if lora_rank:
            inject_adapter_in_model(LoraConfig(r=lora_rank, target_modules="all-linear"), self.lm)
            for weight in self.lm.parameters():
                if weight.requires_grad:
                    weight.data = weight.data.to(lora_dtype)
        self.loss = LigerFusedLinearCrossEntropyLoss() if liger else None

    def forward(self, tokens: Tensor, labels: Tensor) -> Any:
        if self.loss is None:
            return self.lm(tokens, labels=tokens, use_cache=False).loss
        states = self.lm.model(tokens, use_cache=False).last_hidden_state
        return self.loss(self.lm.lm_head.weight, states.flatten(0, 1), labels.flatten())

    def batch(self) -> tuple[Tensor, Tensor]:
        tokens = torch.randint(self.lm.config.vocab_size, self.shape)
        return tokens, tokens.roll(-1, 1)

    def checkpoint(self) -> None:
        self.lm.gradient_checkpointing_enable({"use_reentrant": False})


class ImageModel(nn.Module):
    """A vision transformer of 3.2 billion float32 weights, under autocast."""

    def __init__(self) -> None:
        super().__init__()
        self.vit = VisionTransformer(
            224, patch_size=14, num_layers=42, num_heads=20, hidden_dim=2560, mlp_dim=10240
        )
        nn.init.normal_(self.vit.heads.head.weight, std=0.02)  # At zero, no gradient gets past it.

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return nn.functional.cross_entropy(self.vit(images), labels)

    def batch(self) -> tuple[Tensor, Tensor]:
        return torch.randn(32, 3, 224, 224), torch.randint(1000, (32,))


def _sizes(layers: int, width: int, mlp: int, heads: int, vocabulary: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "vocab_size": vocabulary,
    }


@dataclass(frozen=True)
class Job:
    build: Callable[[], Any]
    micro_batches: int = 4
    # Its plain step needs checkpointing even with the whole of an H200.
    checkpoints: bool = False
    cap_gib: int = 24
    other_ways: tuple[str, ...] = ("plain", "exact")  # Those that can run it, besides Lowtide.


_LLAMA_3B = transformers.LlamaConfig(**_sizes(28, 3072, 8192, 24, 128256), tie_word_embeddings=True)
_LLAMA_8B = transformers.LlamaConfig(**_sizes(32, 4096, 14336, 32, 128256))
_QWEN_32B = transformers.Qwen2Config(**_sizes(64, 5120, 27648, 40, 152064))
_QWEN_1_5B = transformers.Qwen2Config(
    **_sizes(28, 1536, 8960, 12, 151936) | {"num_key_value_heads": 2}, tie_word_embeddings=True
)
# With adapters in float32, as `get_peft_model` makes them.
qwen_1_5b = partial(LanguageModel, _QWEN_1_5B, 16, liger=False, lora_dtype=torch.float32)

JOBS = {
    "llama3b": Job(partial(LanguageModel, _LLAMA_3B), other_ways=("plain", "exact", "torchao")),
    "llama8b": Job(partial(LanguageModel, _LLAMA_8B)),
    "qwen32b": Job(partial(LanguageModel, _QWEN_32B, 16), micro_batches=1, checkpoints=True),
    "vit3b": Job(ImageModel),
    "llama8b-stock": Job(partial(LanguageModel, _LLAMA_8B, liger=False), checkpoints=True),
    "qwen-16k": Job(
        partial(qwen_1_5b, shape=(1, 16384)),
        micro_batches=1,
        cap_gib=16,
        other_ways=("plain", "exact", "liger"),
    ),
    "qwen-64k": Job(partial(qwen_1_5b, shape=(1, 65536)), micro_batches=1, other_ways=()),
}
