"""Training loops of many kinds. Each has a model, a loss, clipping and an optimizer that can be spoilt."""

import contextlib
import copy
from unittest.mock import patch

import torch
from nets import Lambda, chain, randn
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

PARTS = ("model", "loss", "clipping", "optimizer")
ROUNDS = 3
_spoilt = set()


@contextlib.contextmanager
def spoiling(part):
    clip = torch.nn.utils.clip_grad
    total_norm = clip._get_total_norm
    _spoilt.add(part)
    try:
        factor = 1.1 if part == "clipping" else 1

        def spoilt(*args, **kwargs):
            return total_norm(*args, **kwargs) * factor

        with patch.object(clip, "_get_total_norm", spoilt), patch.object(nn.utils, "get_total_norm", spoilt):
            yield
    finally:
        _spoilt.clear()


def off(x):
    """A wrong kernel's result, while the loss is spoilt."""
    return x * (1.1 if "loss" in _spoilt and x.dtype != torch.float64 else 1)


class Kernel(torch.autograd.Function):
    """It changes nothing, but for its gradient below float64 while its part is spoilt."""

    @staticmethod
    def forward(ctx, x, part):
        ctx.part = part
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1.1 if ctx.part in _spoilt and gradient.dtype != torch.float64 else 1), None


kernel = Kernel.apply  # as libraries bind it, at import


class Adam(torch.optim.Adam):
    def step(self, closure=None):
        weight = self.param_groups[0]["params"][0]
        before = weight.detach().clone()
        loss = super().step(closure)
        if "optimizer" in _spoilt and weight.real.dtype != torch.float64:
            weight.data += (weight.data - before) * 0.1
        return loss


def mlp(inputs=8, outputs=4, *more):
    middle = Lambda(lambda x: kernel(x, "model").tanh())
    return chain(
        first=nn.Linear(inputs, 16), middle=nn.Sequential(middle, *more), last=nn.Linear(16, outputs)
    )


def data():
    return [(randn(16, 8, seed=number), torch.arange(16) % 4) for number in range(2 * ROUNDS)]


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.01)
    optimizer.step()


def entropy(logits, labels):
    return F.cross_entropy(kernel(logits, "loss"), labels)


def classifier():
    return mlp(8, 4, nn.BatchNorm1d(16), nn.Dropout(0.1))


def trainer(model, watching, folder):
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **others):
            return entropy(model(inputs["input"]), inputs["labels"])

    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "remove_unused_columns": False}
    sizes = {"max_steps": ROUNDS, "gradient_accumulation_steps": 2, "warmup_steps": 2, "max_grad_norm": 0.01}
    settings = transformers.TrainingArguments(folder, use_cpu=True, bf16=True, **quiet, **sizes)
    rows = [{"input": row, "labels": label} for batch in data() for row, label in zip(*batch, strict=True)]
    with watching(model):
        Trainer(model, settings, train_dataset=rows, optimizers=(Adam(model.parameters()), None)).train()


def lightning(model, watching, folder):
    import lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.first, self.middle, self.last = model

        def forward(self, x):
            return self.last(self.middle(self.first(x)))

        def training_step(self, batch, index):
            loss = entropy(self.forward(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, index):
            self.log("right", (self(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self):
            return Adam(self.parameters())

    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    sizes = {"max_epochs": 1, "accumulate_grad_batches": 2, "gradient_clip_val": 0.01}
    module, loader = Module(), torch.utils.data.DataLoader(data(), None)
    with watching(module):
        pl.Trainer(accelerator="cpu", default_root_dir=folder, **quiet, **sizes).fit(module, loader, loader)


def accelerate(model, watching, folder):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model, Adam(model.parameters()))
    with watching(model):
        for x, labels in data():
            with accelerator.accumulate(model):
                accelerator.backward(entropy(model(x), labels))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.01)
                optimizer.step()
                optimizer.zero_grad()
    AcceleratorState._reset_state(True)


def mixed_precision(model, watching, folder):
    optimizer = Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**26, backoff_factor=2.0**-8)
    with watching(model):
        for x, labels in data():
            with torch.autocast("cpu", torch.float16):
                loss = entropy(model(x), labels)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()


def adversaries():
    critic = chain(
        first=nn.utils.parametrizations.spectral_norm(nn.Linear(8, 16)),
        act=nn.LeakyReLU(),
        last=nn.Linear(16, 1),
    )
    return nn.ModuleDict({"maker": mlp(4, 8), "critic": critic})


def gan(model, watching, folder):
    """Only the generator's model and loss can be spoilt, and its update comes second."""
    of_critic, of_maker = Adam(model.critic.parameters()), Adam(model.maker.parameters())
    criterion, real = nn.BCEWithLogitsLoss(), torch.ones(16, 1)
    with watching(model):
        for x, _ in data()[:ROUNDS]:
            fake = model.maker(torch.randn(16, 4))
            update(
                of_critic, criterion(model.critic(x), real) + criterion(model.critic(fake.detach()), real * 0)
            )
            update(of_maker, criterion(kernel(model.critic(fake), "loss"), real))


def gradient_penalty(model, watching, folder):
    optimizer = Adam(model.parameters())
    with watching(model):
        for x, _ in data()[:ROUNDS]:
            share = torch.rand(16, 1)
            between = (share * x + (1 - share) * x.flip(0)).requires_grad_()
            (slope,) = torch.autograd.grad(model(between).sum(), between, create_graph=True)
            update(optimizer, model(x).mean() + 10 * (kernel(slope, "loss").norm(dim=1) - 1).square().mean())


def distillation(model, watching, folder):
    teacher, optimizer, features = mlp(8, 4).eval(), Adam(model.parameters()), {}
    for name, net in (("student", model), ("teacher", teacher)):
        net.middle.register_forward_hook(lambda module, given, made, name=name: features.update({name: made}))
    with watching(model):
        for x, labels in data()[:ROUNDS]:
            with torch.no_grad():
                soft = teacher(x).div(2).softmax(1)
            logits = model(x)
            loss = F.kl_div((logits / 2).log_softmax(1), soft, reduction="batchmean") * 4
            loss += F.mse_loss(kernel(features["student"], "loss"), features["teacher"])
            update(optimizer, loss + F.cross_entropy(logits, labels))


def q_learning(model, watching, folder):
    target, optimizer = copy.deepcopy(model), Adam(model.parameters())
    with watching(model):
        for states, actions in data()[:ROUNDS]:
            with torch.no_grad():
                actions[0] = model(states[:1]).argmax().item()
            goes_on, future = states[:, 0] > -1, torch.zeros(16)
            with torch.no_grad():
                future[goes_on] = target(states.roll(1, 0)[goes_on]).max(1).values
            chosen = model(states).gather(1, actions[:, None])
            update(
                optimizer, nn.SmoothL1Loss()(kernel(chosen, "loss"), (states[:, 1] + 0.9 * future)[:, None])
            )
            for own, trained in zip(target.parameters(), model.parameters(), strict=True):
                own.data.lerp_(trained.data, 0.1)


def coders():
    return nn.ModuleDict({"encoder": mlp(8, 8), "decoder": mlp(4, 8)})


def variational(model, watching, folder):
    optimizer = Adam(model.parameters())
    with watching(model):
        for x, _ in data()[:ROUNDS]:
            mean, spread = model.encoder(x).chunk(2, 1)
            code = torch.distributions.Normal(mean, F.softplus(spread))
            made = checkpoint(model.decoder, code.rsample(), use_reentrant=True)
            apart = torch.distributions.kl_divergence(code, torch.distributions.Normal(0.0, 1.0))
            update(optimizer, F.mse_loss(kernel(made, "loss"), x) + apart.mean())


def recurrent():
    return nn.ModuleDict({"cell": nn.GRU(8, 8), "head": mlp()})


def through_time(model, watching, folder):
    optimizer, hidden = Adam(model.parameters()), torch.zeros(1, 4, 8)
    with watching(model):
        for x, labels in data():
            states, hidden = model.cell(x.view(4, 4, 8), hidden.detach())
            update(optimizer, entropy(model.head(F.dropout(states, 0.1)).flatten(0, 1), labels))


LOOPS = {
    trainer: classifier,
    lightning: classifier,
    accelerate: classifier,
    mixed_precision: classifier,
    gan: adversaries,
    gradient_penalty: mlp,
    distillation: mlp,
    q_learning: mlp,
    variational: coders,
    through_time: recurrent,
}
