"""Trains through Hugging Face's Trainer, reporting each step to a Run."""

import tempfile

import torch

from device import ON_GPU


def train_with_trainer(run, model, batches, *, record_model=True, **arguments):
    """`batches` are tensors of token ids, taken in order."""
    import transformers

    class Report(transformers.TrainerCallback):
        def on_optimizer_step(self, *_, **__):
            run.end_step(*([model] if record_model else []))

        def on_log(self, *_, logs, **__):
            run.record(loss=logs.get("loss"), eval_loss=logs.get("eval_loss"))

    # Lists, so that the only batch in PyTorch's memory is the one in use.
    data = [{"input_ids": ids.tolist(), "labels": ids.tolist()} for ids in batches]

    def collate(examples):
        return {name: torch.tensor(ids) for name, ids in examples[0].items()}

    with tempfile.TemporaryDirectory() as folder:
        defaults = {
            "output_dir": folder,
            "use_cpu": not ON_GPU,
            "num_train_epochs": 1,
            "per_device_train_batch_size": 1,
            "per_device_eval_batch_size": 1,
            "train_sampling_strategy": "sequential",
            "dataloader_pin_memory": False,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }
        transformers.Trainer(
            model=model,
            args=transformers.TrainingArguments(**(defaults | arguments)),
            train_dataset=data,
            eval_dataset=data[:1],
            data_collator=collate,
            callbacks=[Report()],
        ).train()
