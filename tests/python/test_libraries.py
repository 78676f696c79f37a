"""Models and loops from the libraries that people train with."""

import pytest
import torch
from torch.nn import functional

from device import DEVICE, ON_GPU, SCALE
from harness import same_as_plain
from nets import (
    STEPS,
    VOCABULARY,
    WIDTH,
    adamw,
    batch,
    language_loss,
    llama,
    loss_of,
    net,
    tokens,
    train,
)
from trainer import train_with_trainer


def gpt2():
    import transformers

    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_positions=64, n_embd=WIDTH, n_layer=6, n_head=2, use_cache=False
    )
    return transformers.GPT2LMHeadModel(config).to(DEVICE)


def lora(model):
    import peft

    config = peft.LoraConfig(
        r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config).train()


@pytest.fixture(scope="module")
def llama_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    llama().save_pretrained(folder)
    return folder


def train_classifier(run, model, size, rows):
    model = run.limit(model.to(DEVICE))

    def forward():
        images = torch.randn(rows * SCALE, 3, size, size, device=DEVICE)
        labels = torch.randint(10, (len(images),), device=DEVICE)
        return functional.cross_entropy(model(images), labels)

    train(run, model, forward)


@same_as_plain
def test_trainer_with_evaluation_and_checkpoint_files(run):
    batches = (tokens(length) for length in (56, 60, 52, 64))
    arguments = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps"}
    train_with_trainer(run, run.limit(gpt2()), batches, save_steps=2, **arguments)


@same_as_plain
def test_trainer_with_bf16_and_accumulation(run):
    batches = (tokens() for _ in range(6))
    train_with_trainer(run, run.limit(llama()), batches, bf16=True, gradient_accumulation_steps=2)


@same_as_plain
def test_keyword_inputs_and_a_loss_from_a_dataclass_output(run):
    import transformers

    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=8,
        num_attention_heads=2,
        max_position_embeddings=64,
    )
    model = run.limit(transformers.BertModel(config).to(DEVICE))

    def forward():
        ids = tokens()
        output = model(input_ids=ids, attention_mask=ids > 4)
        return loss_of(output.pooler_output) + output.last_hidden_state[:, 1].mean()

    train(run, model, forward)


@same_as_plain
def test_lora(run):
    model = run.limit(lora(llama()))
    train(run, model, lambda: language_loss(model))


@same_as_plain
def test_lora_through_trainer_with_the_base_model_limited(run):
    # PEFT calls the base model's `forward` directly, past its module hooks.
    train_with_trainer(run, lora(run.limit(llama())), (tokens() for _ in range(STEPS)))


def quantized(folder):
    import transformers

    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map={"": DEVICE}
    )


@same_as_plain
def test_qlora(run, llama_folder):
    model = run.limit(lora(quantized(llama_folder)))
    train(run, model, lambda: language_loss(model), steps=3)


# With so few layers, the one being rerun is most of the peak.
@same_as_plain
def test_qlora_with_the_checkpointing_that_peft_turns_on(run, llama_folder):
    import peft

    model = run.limit(lora(peft.prepare_model_for_kbit_training(quantized(llama_folder))))
    assert model.is_gradient_checkpointing
    train(run, model, lambda: language_loss(model), steps=3)


@pytest.mark.skipif(not ON_GPU, reason="Liger's kernels need a GPU")
@same_as_plain
def test_liger(run):
    from liger_kernel import transformers as liger

    # Liger's modules and functions, not its patches, which would change every later Llama too.
    model = llama()
    for layer in model.model.layers:
        layer.mlp = liger.LigerSwiGLUMLP(model.config).to(DEVICE)
        layer.input_layernorm = liger.LigerRMSNorm(WIDTH).to(DEVICE)
        layer.post_attention_layernorm = liger.LigerRMSNorm(WIDTH).to(DEVICE)
    cross_entropy = liger.LigerCrossEntropyLoss()  # Writes its gradient over the logits.
    model.loss_function = lambda logits, labels, **_: cross_entropy(
        logits.flatten(0, 1), labels.flatten()
    )
    train(run, run.limit(model), lambda: language_loss(model))


@pytest.mark.parametrize("whole_module", [False, True])
@same_as_plain
def test_lightning(run, whole_module):
    import lightning
    from lightning.fabric.plugins import environments

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()

        def forward(self, x):
            return self.net(x)

        def training_step(self, _):
            return loss_of(self(batch()))

        def validation_step(self, _):
            run.record(validation_loss=loss_of(self(batch())))

        def on_train_batch_end(self, outputs, *_):
            run.end_step(self, loss=outputs["loss"])

        def configure_optimizers(self):
            return adamw(self)

    task = Task()
    run.limit(task if whole_module else task.net)
    lightning.Trainer(
        accelerator=DEVICE,
        devices=1,
        plugins=[environments.LightningEnvironment()],  # No MPI probe.
        max_epochs=2,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(task, train_dataloaders=range(2), val_dataloaders=range(1))


@same_as_plain
def test_diffusers_unet(run):
    import diffusers

    model = diffusers.UNet2DModel(
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        norm_num_groups=4,
        dropout=0.1,
    ).to(DEVICE)
    scheduler = diffusers.DDPMScheduler()

    def forward():
        images, noise = torch.randn(2, 4 * SCALE, 3, 32, 32, device=DEVICE)
        times = torch.randint(1000, (len(images),), device=DEVICE)
        noisy = scheduler.add_noise(images, noise, times)
        return functional.mse_loss(model(noisy, timestep=times).sample, noise)

    train(run, run.limit(model), forward)


@same_as_plain
def test_timm_vision_transformer_with_stochastic_depth(run):
    import timm

    sizes = {"img_size": 32, "patch_size": 4, "embed_dim": WIDTH, "depth": 8, "num_heads": 2}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=10, drop_path_rate=0.2, **sizes)
    train_classifier(run, model, size=32, rows=6)


@same_as_plain
def test_torchvision_regnet_with_inplace_activations(run):
    from torchvision.models import regnet

    blocks = regnet.BlockParams(
        depths=[5, 3],
        widths=[16, 32],
        group_widths=[16, 16],
        bottleneck_multipliers=[1.0, 1.0],
        strides=[1, 2],
        se_ratio=0.25,
    )
    train_classifier(run, regnet.RegNet(blocks, num_classes=10, stem_width=16), size=32, rows=12)


@same_as_plain
def test_torchvision_swin(run):
    from torchvision import models

    model = models.SwinTransformer(
        patch_size=[2, 2],
        embed_dim=16,
        depths=[6, 2],
        num_heads=[2, 2],
        window_size=[4, 4],
        num_classes=10,
    )
    train_classifier(run, model, size=32, rows=2)
