"""Six silent bugs from public trackers, each rebuilt on one tiny language model for two ranks.

`build(bug)` gives the faulty parallel program, and `build(bug, fixed=True)` the same one with its fix.
The plain model is the same for all of them.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

BATCH, LENGTH, VOCABULARY, WIDTH, HEAD_WIDTH, EXPERTS = 4, 6, 12, 8, 2, 2
SMOOTHING = 0.1

Step = Callable[[nn.Module, Tensor, Tensor], None]


class Bug(NamedTuple):
    source: str
    what: str
    keys: dict[str, Any]
    modules: tuple[str, ...]
    phase: str


BUGS: dict[str, Bug] = {
    "local_label_smoothing": Bug(
        "NVIDIA/Megatron-LM issue 737",
        "With the vocabulary split, each rank smooths the labels over its own words only.",
        {"ranks": 2},
        ("criterion",),
        "forward",
    ),
    "router_not_summed": Bug(
        "NVIDIA/Megatron-LM pull request 619",
        "With the sequence split, the router keeps the gradient of its own rank's tokens only.",
        {"ranks": 2},
        ("mixture.router",),
        "backward",
    ),
    "experts_not_averaged": Bug(
        "deepspeedai/DeepSpeed issue 6545",
        "An expert's gradient is divided by the number of its copies, not of the batch's shares.",
        {"ranks": 2},
        ("mixture.experts",),
        "backward",
    ),
    "exchange_mixes_samples": Bug(
        "deepspeedai/DeepSpeed issue 5808",
        "The all-to-all before attention joins pieces of different samples into one sequence.",
        {"ranks": 2},
        ("attention",),
        "forward",
    ),
    "pipeline_rescales_accumulated": Bug(
        "pytorch/torchtitan issue 1733",
        "Each run of the pipeline's schedule also shrinks the gradients that earlier runs accumulated.",
        {"ranks": 2},
        ("",),
        "backward",
    ),
    "experts_missing_from_norm": Bug(
        "NVIDIA/Megatron-LM pull request 5916",
        "Clipping takes the experts of tensor-parallel ranks for copies, and counts only those of rank 0.",
        {"ranks": 2, "optimizer": "sgd", "clip_grad_norm": 0.1},
        ("",),
        "update",
    ),
}


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Causal attention on (batch, length, heads, width)."""
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * HEAD_WIDTH**-0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(future, -torch.inf).softmax(-1), value)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.attend = attend

    def forward(self, x: Tensor) -> Tensor:
        heads = [layer(x).unflatten(-1, (-1, HEAD_WIDTH)) for layer in (self.query, self.key, self.value)]
        return self.out(self.attend(*heads).flatten(2))


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) * WIDTH**-0.5)

    def forward(self, slots: Tensor) -> Tensor:
        return (slots @ self.weight).tanh()


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS, bias=False), Experts()

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        gate, choice = self.router(rows).softmax(-1).max(-1, keepdim=True)
        # Every expert has a slot for every token, so no shape depends on the routing.
        chosen = choice == torch.arange(EXPERTS, device=x.device).view(-1, 1, 1)
        return (gate * self.experts(chosen * rows).sum(0)).view(x.shape)


class Criterion(nn.Module):
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits.mT, labels, reduction="none", label_smoothing=SMOOTHING)


class Net(nn.Module):
    def __init__(self, bug: str, fixed: bool) -> None:
        super().__init__()
        self.bug, self.fixed = bug, fixed
        self.words, self.attention, self.mixture = nn.Embedding(VOCABULARY, WIDTH), Attention(), Mixture()
        self.head, self.criterion = nn.Linear(WIDTH, VOCABULARY, bias=False), Criterion()

    def first_half(self, tokens: Tensor) -> Tensor:
        x = self.words(tokens)
        return x + self.attention(x)

    def second_half(self, x: Tensor) -> Tensor:
        return self.head(x + self.mixture(x))

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return self.criterion(self.second_half(self.first_half(tokens)), labels)


def build(bug: str, fixed: bool = False) -> Net:
    if bug not in BUGS:
        raise ValueError(f"There is no bug {bug!r}. Choose from {', '.join(BUGS)}.")
    return Net(bug, fixed)


def inputs() -> tuple[Tensor, Tensor]:
    return torch.randint(VOCABULARY, (BATCH, LENGTH)), torch.randint(VOCABULARY, (BATCH, LENGTH))


def loss(token_losses: Tensor) -> Tensor:
    return token_losses.mean()


class Communicate(torch.autograd.Function):
    """Runs one collective on a value, and another on its gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, on_value: Callable, on_gradient: Callable) -> Tensor:
        context.on_gradient = on_gradient
        return on_value(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.on_gradient(gradient), None, None


def own(x: Tensor, dim: int = 1) -> Tensor:
    return x.chunk(dist.get_world_size(), dim)[dist.get_rank()].clone()


def joined(x: Tensor, dim: int = 1) -> Tensor:
    pieces = [x.new_empty(x.shape) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, x.contiguous())
    return torch.cat(pieces, dim)


def reduced(x: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
    x = x.contiguous().clone()
    dist.all_reduce(x, operation)
    return x


def exchanged(x: Tensor) -> Tensor:
    received = x.new_empty(x.shape)
    dist.all_to_all_single(received, x.contiguous())
    return received


def all_to_all(x: Tensor) -> Tensor:
    return Communicate.apply(x, exchanged, exchanged)


def enter_split(x: Tensor) -> Tensor:
    return Communicate.apply(x, torch.clone, reduced)


def leave_split(x: Tensor) -> Tensor:
    return Communicate.apply(x, reduced, torch.clone)


def surround(module: nn.Module, before: Callable, after: Callable) -> None:
    module.register_forward_pre_hook(lambda _, given: before(given[0]))
    module.register_forward_hook(lambda _, given, output: after(output))


def split_along(module: nn.Module, dim: int) -> None:
    """Gives the module this rank's piece of its input, and joins the outputs of all ranks."""
    take, join = partial(own, dim=dim), partial(joined, dim=dim)
    surround(module, lambda x: Communicate.apply(x, take, join), lambda x: Communicate.apply(x, join, take))


def shard(module: nn.Module, dim: int) -> nn.Parameter:
    module.weight = nn.Parameter(own(module.weight.detach(), dim))
    return module.weight


def sum_gradients(parameters: Iterable[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.grad = reduced(parameter.grad)


def split_vocabulary(model: Net) -> nn.Module:
    def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
        shifted = logits - reduced(logits.detach().amax(-1, keepdim=True), dist.ReduceOp.MAX)
        own_words = own(torch.arange(VOCABULARY, device=labels.device), 0)
        target = leave_split((shifted * (labels.unsqueeze(-1) == own_words)).sum(-1))
        mean = leave_split(shifted.sum(-1)) / VOCABULARY if model.fixed else shifted.mean(-1)
        return leave_split(shifted.exp().sum(-1)).log() - (1 - SMOOTHING) * target - SMOOTHING * mean

    shard(model.head, 0)
    model.head.register_forward_pre_hook(lambda _, given: enter_split(given[0]))
    model.criterion.forward = cross_entropy
    return model


def split_sequence_in_mixture(model: Net) -> tuple[nn.Module, Step]:
    mixture = model.mixture
    split_along(mixture, 1)
    marked_as_partial = [mixture.experts.weight, *([mixture.router.weight] if model.fixed else [])]

    def step(module: nn.Module, tokens: Tensor, labels: Tensor) -> None:
        loss(module(tokens, labels)).backward()
        sum_gradients(marked_as_partial)

    return model, step


def split_experts_and_batch(model: Net) -> tuple[nn.Module, Step]:
    ranks, expert_weight = dist.get_world_size(), shard(model.mixture.experts, 0)
    # A rank has one expert, whose weight broadcasts over the slots that come from each rank.
    surround(model.mixture.experts, all_to_all, all_to_all)
    copies_of_an_expert = ranks // EXPERTS

    def step(module: nn.Module, tokens: Tensor, labels: Tensor) -> None:
        loss(module(own(tokens, 0), own(labels, 0))).backward()
        for parameter in module.parameters():
            if parameter is expert_weight:
                parameter.grad /= ranks if model.fixed else copies_of_an_expert
            else:
                parameter.grad = reduced(parameter.grad) / ranks

    return model, step


def split_context(model: Net) -> tuple[nn.Module, Step]:
    ranks = dist.get_world_size()

    def whole_sequence_of_own_heads(x: Tensor) -> Tensor:
        pieces = all_to_all(torch.stack(x.chunk(ranks, 2)))
        # The pieces arrive ordered by sender, so a bare reshape is right only for a batch of one.
        ordered = pieces.transpose(0, 1) if model.fixed else pieces
        return ordered.reshape(len(x), LENGTH, -1, HEAD_WIDTH)

    def attend_across_ranks(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        attended = attend(*map(whole_sequence_of_own_heads, (query, key, value)))
        return torch.cat(all_to_all(torch.stack(attended.chunk(ranks, 1))).unbind(), 2)

    def step(module: nn.Module, tokens: Tensor, labels: Tensor) -> None:
        (loss(module(own(tokens), own(labels))) / ranks).backward()
        sum_gradients(module.parameters())

    model.attention.attend = attend_across_ranks
    return model, step


def split_layers(model: Net) -> tuple[nn.Module, Step]:
    # This import is slow, and no other bug needs it.
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank, runs, microbatches = dist.get_rank(), 2, 2
    for name in ("mixture", "head", "criterion") if rank == 0 else ("words", "attention"):
        delattr(model, name)
    model.forward = model.first_half if rank == 0 else model.second_half
    # The fix divides the loss by the microbatches, where the schedule would divide all of `.grad`.
    divisor = runs * microbatches if model.fixed else runs

    def scaled_loss(logits: Tensor, labels: Tensor) -> Tensor:
        return loss(model.criterion(logits, labels)) / divisor

    def step(module: nn.Module, tokens: Tensor, labels: Tensor) -> None:
        stage = PipelineStage(module, rank, 2, tokens.device)
        schedule = ScheduleGPipe(stage, microbatches, scaled_loss, scale_grads=not model.fixed)
        for run_tokens, run_labels in zip(tokens.chunk(runs), labels.chunk(runs), strict=True):
            if rank == 0:
                schedule.step(run_tokens)
            else:
                schedule.step(target=run_labels)

    return model, step


def split_heads_and_experts(model: Net) -> nn.Module:
    attention = model.attention
    marked_as_split = {shard(layer, 0) for layer in (attention.query, attention.key, attention.value)}
    marked_as_split.add(shard(attention.out, 1))
    surround(attention, enter_split, leave_split)
    expert_weight = shard(model.mixture.experts, 0)
    split_along(model.mixture.experts, 0)
    # Tensor parallelism does not cut an expert, yet each of its ranks holds a different one.
    if model.fixed:
        marked_as_split.add(expert_weight)

    def clip_grad_norm_(max_norm: float) -> Tensor:
        # A weight that every rank holds must count once, so rank 0 alone adds the unmarked ones.
        counted = [each for each in model.parameters() if each in marked_as_split or dist.get_rank() == 0]
        norm = reduced(sum(each.grad.square().sum() for each in counted)).sqrt()
        nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, norm)
        return norm

    model.clip_grad_norm_ = clip_grad_norm_
    return model


def parallelize(model: Net) -> nn.Module | tuple[nn.Module, Step]:
    return {
        "local_label_smoothing": split_vocabulary,
        "router_not_summed": split_sequence_in_mixture,
        "experts_not_averaged": split_experts_and_batch,
        "exchange_mixes_samples": split_context,
        "pipeline_rescales_accumulated": split_layers,
        "experts_missing_from_norm": split_heads_and_experts,
    }[model.bug](model)
