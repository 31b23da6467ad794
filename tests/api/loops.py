"""Training loops that we did not write, and one that anyone might, each around the same small net."""

import contextlib

import torch
from torch import nn

from parity_runner import watch

STEPS = 8


class Activation(nn.Module):
    """tanh, which `spoil` may change in its call number `at`, counted in training mode."""

    def __init__(self, spoil=None, at=None):
        super().__init__()
        self.spoil, self.at, self.calls = spoil, at, 0

    def forward(self, x):
        self.calls += self.training
        return self.spoil(x) if self.spoil and self.at in (None, self.calls) else x.tanh()


def too_large(x):
    return x.tanh() * (1 if x.dtype == torch.float64 else 1.0001 if x.dtype == torch.float32 else 1.1)


def kernels_nan(x):
    return x.tanh() * (1 if x.dtype == torch.float64 else torch.nan)


class Net(nn.Module):
    def __init__(self, *fault):
        super().__init__()
        self.first, self.norm, self.middle = nn.Linear(8, 32), nn.BatchNorm1d(32), Activation(*fault)
        self.drop, self.last = nn.Dropout(0.1), nn.Linear(32, 4)

    def forward(self, x, labels=None):
        logits = self.last(self.drop(self.middle(self.norm(self.first(x)))))
        if labels is None:
            return logits
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def samples(count=16 * STEPS):
    generator = torch.Generator().manual_seed(1)
    return [{"x": torch.randn(8, generator=generator), "labels": torch.tensor(n % 4)} for n in range(count)]


def batches(count=STEPS):
    return list(torch.utils.data.DataLoader(samples(16 * count), 16))


def plain_loop(model, watching, folder=None):
    optimizer = torch.optim.AdamW(model.parameters())
    with watching(model, optimizer):
        for batch in batches():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["x"]), batch["labels"]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()


def hugging_face(model, watching, folder, **arguments):
    import transformers

    arguments = {"bf16": True, "max_steps": STEPS, "per_device_train_batch_size": 16, **arguments}
    data = arguments.pop("data", None) or samples()
    settings = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        learning_rate=1e-3,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **arguments,
    )
    trainer = transformers.Trainer(model, settings, train_dataset=data)
    with watching(model):
        trainer.train()


def lightning(model, watching, folder):
    import lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch, index):
            loss = self.net(**batch)["loss"]
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, index):
            self.net(batch["x"])

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=1, gradient_clip_val=1.0, default_root_dir=folder, **quiet
    )
    loader, module = torch.utils.data.DataLoader(samples(), 16), Module()
    with watching(module):
        trainer.fit(module, loader, loader)


def unwatched(*arguments):
    return contextlib.nullcontext()


def bits_of(model):
    return {name: value.reshape(-1).view(torch.uint8).tolist() for name, value in model.state_dict().items()}


def watched_reports(loop, build, folder=None, **arguments):
    """The loop is run twice, and must end with the same bits whether or not it is watched."""
    watches, ends = [], []

    def watching(*given):
        watches.append(watch(*given, **arguments))
        return watches[0]

    for context in (unwatched, watching):
        torch.manual_seed(0)
        model = build()
        loop(model, context, folder)
        ends.append((bits_of(model), torch.get_rng_state().tolist()))
    assert ends[0] == ends[1]
    return watches[0].reports


def summary(report):
    return report.runs.summary[0]


def loop_with(step, make_optimizer=torch.optim.Adam, count=STEPS):
    def loop(model, watching, folder):
        optimizer = make_optimizer(model.parameters())
        with watching(model):
            for number, batch in enumerate(batches(count), 1):
                optimizer.zero_grad()
                step(model, batch["x"], number).backward()
                optimizer.step()

    return loop


def squares(model, x, number):
    return model(x).float().square().mean()
