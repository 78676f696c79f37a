"""Training scripts that know nothing of Lowtide. Each prints its losses and its peak as JSON.

python scripts_for_run.py NAME
"""

import json
import os
import sys
import tempfile

import torch
from torch import nn

from device import DEVICE, ON_GPU, Counter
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


def loop(wrap=lambda model: model):
    model = wrap(net(depth=24))
    optimizer = torch.optim.AdamW(model.parameters())
    for x in loader(num_workers=1):
        loss = loss_of(model(x.to(DEVICE)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def ranks():
    torch.distributed.init_process_group("nccl" if ON_GPU else "gloo")
    yield from loop(nn.parallel.DistributedDataParallel)
    torch.distributed.destroy_process_group()


def trainer():
    import transformers

    model = llama(layers=12)
    data = [{"input_ids": row, "labels": row} for row in tokens(rows=16).tolist()]
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            use_cpu=not ON_GPU,
            num_train_epochs=1,
            per_device_train_batch_size=len(data) // 4,
            dataloader_pin_memory=False,
            report_to=[],
            disable_tqdm=True,
        )
        yield transformers.Trainer(model, settings, train_dataset=data).train().training_loss


def main(name):
    torch.manual_seed(0)
    with Counter() as counter:
        losses = list(globals()[name]())
        counter.lap()
    if os.environ.get("RANK", "0") == "0":
        peak = counter.start_bytes + counter.laps[0].peak
        print(json.dumps({"losses": losses, "peak": peak}))


if __name__ == "__main__":
    main(sys.argv[1])
