"""TRL's trainers, with evaluation, generation, a reference and saving, at a third of the peak."""

import pytest
import torch
from safetensors.torch import load_file

from device import ON_GPU
from harness import assert_same, assert_within, execute

WORDS = [f"w{number}" for number in range(254)]
WIDTH = 1024 if ON_GPU else 64
LENGTH = 256 if ON_GPU else 24


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("lm")
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<end>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    ).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=3,
        num_attention_heads=2,
        pad_token_id=0,
        eos_token_id=1,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def text(length=LENGTH):
    return "".join(f" {WORDS[index]}" for index in torch.randint(len(WORDS), (length,)))


def reward(completions, **_):
    return [float(each.count("1")) for each in completions]


# For each: an example, and what its settings and its trainer take besides.
METHODS = {
    "SFT": (lambda: {"text": text()}, {}, {}),
    "DPO": (lambda: {"prompt": text(4), "chosen": text(), "rejected": text()}, {}, {}),
    "GRPO": (
        lambda: {"prompt": text()},
        {"num_generations": 2, "max_completion_length": 4, "beta": 0.04},
        {"reward_funcs": reward},
    ),
}


@pytest.mark.parametrize("method", METHODS)
def test_the_losses_and_the_saved_weights_are_plain_pytorchs(method, pretrained, tmp_path):
    import datasets
    import transformers
    import trl

    example, settings, arguments = METHODS[method]

    def scenario(run):
        class Report(transformers.TrainerCallback):
            def on_log(self, *_, logs, **__):
                run.end_step(loss=logs.get("loss"), eval_loss=logs.get("eval_loss"))

        run.limit(None)
        data = datasets.Dataset.from_list([example() for _ in range(16)])
        config = getattr(trl, f"{method}Config")(
            output_dir=tmp_path,
            use_cpu=not ON_GPU,
            max_steps=4,
            learning_rate=1e-3,
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            eval_strategy="steps",
            eval_steps=2,
            save_steps=2,
            logging_steps=1,
            dataloader_pin_memory=False,
            report_to=[],
            disable_tqdm=True,
            **settings,
        )
        getattr(trl, f"{method}Trainer")(
            str(pretrained),
            args=config,
            train_dataset=data,
            eval_dataset=data.select(range(4)),
            callbacks=[Report()],
            **arguments,
        ).train()
        run.record(**load_file(tmp_path / "checkpoint-4" / "model.safetensors"))

    plain = execute(scenario)
    limited = execute(scenario, plain.peak // 3)
    assert_same(plain, limited)
    assert_within(plain.peak // 3, limited)
