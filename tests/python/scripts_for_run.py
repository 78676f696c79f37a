"""Training scripts that know nothing of Lowtide. Each prints its losses and its peak as JSON.

python scripts_for_run.py NAME
"""

import functools
import json
import os
import sys
import tempfile

import torch
from torch import nn

from device import DEVICE, ON_GPU, SCALE, Counter
from nets import batch, llama, loss_of, net, tokens


class Batches(torch.utils.data.Dataset):
    def __init__(self):
        self.batches = [batch().cpu() for _ in range(4)]

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def loader(**options):
    return torch.utils.data.DataLoader(Batches(), batch_size=None, **options)


def fit(model, loss_on, batches):
    """With DDP under a launcher."""
    if "RANK" in os.environ:
        torch.distributed.init_process_group("nccl" if ON_GPU else "gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for x in batches:
        loss = loss_on(model, x.to(DEVICE))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def loop():
    return fit(net(depth=24), lambda model, x: loss_of(model(x)), loader(num_workers=1))


def vision():
    import timm

    sizes = {"img_size": 32, "patch_size": 4, "embed_dim": 32, "depth": 12, "num_heads": 2}
    model = timm.create_model("vit_tiny_patch16_224", drop_path_rate=0.2, **sizes).to(DEVICE)
    return fit(model, lambda model, x: loss_of(model(x)), torch.randn(4, 8 * SCALE, 3, 32, 32))


def diffusion():
    import diffusers

    model = diffusers.UNet2DModel(
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        norm_num_groups=4,
    ).to(DEVICE)
    scheduler = diffusers.DDPMScheduler()

    def loss_on(model, images):
        noise, times = torch.randn_like(images), torch.randint(1000, (len(images),), device=DEVICE)
        noisy = scheduler.add_noise(images, noise, times)
        return nn.functional.mse_loss(model(noisy, timestep=times).sample, noise)

    return fit(model, loss_on, torch.randn(4, 4 * SCALE, 3, 32, 32))


def lightning():
    import lightning
    from lightning.pytorch.plugins import environments

    losses = []

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net(depth=24)

        def training_step(self, x):
            loss = loss_of(self.net(x))
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    launcher = (
        environments.TorchElasticEnvironment if ranks > 1 else environments.LightningEnvironment
    )
    lightning.Trainer(  # Naming the launcher saves a search for MPI.
        accelerator=DEVICE, devices=ranks, plugins=[launcher()], max_steps=4, barebones=True
    ).fit(Task(), loader())
    return losses


def with_trainer(trainer, settings, wrap=list, **arguments):
    model = llama(layers=12)
    data = [{"input_ids": row, "labels": row} for row in tokens(rows=16).tolist()]
    with tempfile.TemporaryDirectory() as folder:
        options = settings(
            folder,
            use_cpu=not ON_GPU,
            max_steps=4,
            per_device_train_batch_size=len(data) // 4,
            dataloader_pin_memory=False,
            report_to=[],
            disable_tqdm=True,
        )
        yield trainer(model, options, train_dataset=wrap(data), **arguments).train().training_loss


def trainer():
    import transformers

    return with_trainer(transformers.Trainer, transformers.TrainingArguments)


def sft():
    import datasets
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<end>": 1}, "<pad>"))
    return with_trainer(
        trl.SFTTrainer,
        functools.partial(trl.SFTConfig, gradient_checkpointing=False),
        wrap=datasets.Dataset.from_list,
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
        ),
    )


def main(name):
    torch.manual_seed(0)
    with Counter() as counter:
        losses = list(globals()[name]())
        counter.lap()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    if os.environ.get("RANK", "0") == "0":
        peak = counter.start_bytes + counter.laps[0].peak
        print(json.dumps({"losses": losses, "peak": peak}))


if __name__ == "__main__":
    main(sys.argv[1])
