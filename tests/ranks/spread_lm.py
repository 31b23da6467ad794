"""A model file: a small language model, and many ways to spread it. `way` picks one, and `slip` spoils it."""

import copy
import os
import signal
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.nn import functional as with_gradient
from torch.nn import functional

WORDS, WIDTH, HEADS, TOKENS, EXPERTS = 38, 32, 4, 8, 4


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.back = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.attend = lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, WIDTH // HEADS)).permute(2, 0, 3, 1, 4)
        return self.back(self.attend(q, k, v).transpose(1, 2).flatten(2))


class Feed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.rise, self.fall = nn.Linear(WIDTH, 48), nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)

    def forward(self, x):
        return self.fall(functional.silu(self.gate(x)) * self.rise(x))


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS), nn.ModuleList(Feed() for _ in range(EXPERTS))

    def work(self, rows, chosen, first=0):
        done = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts, first):
            (own,) = (chosen == number).nonzero(as_tuple=True)
            done = done.index_add(0, own, expert(rows[own]))
        return done

    def forward(self, x):
        rows = x.flatten(0, 1)
        share, chosen = self.router(rows).softmax(-1).max(-1)
        return (self.work(rows, chosen) * share[:, None]).view_as(x)


class Layer(nn.Module):
    def __init__(self, is_routed):
        super().__init__()
        self.first, self.mixer, self.second = nn.RMSNorm(WIDTH, 1e-6), Mixer(), nn.LayerNorm(WIDTH)
        self.feed, self.drop = Routed() if is_routed else Feed(), nn.Dropout(0.1)

    def forward(self, x):
        x = x + self.mixer(self.first(x))
        return x + self.drop(self.feed(self.second(x)))


class Net(nn.Module):
    def __init__(self, way, slip):
        super().__init__()
        self.way, self.slip = way, slip
        self.words = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.Sequential(*(Layer(is_routed=way == "experts") for _ in range(2)))
        self.register_buffer("centre", torch.zeros(WIDTH))
        self.last, self.scores = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        if way in ("stages", "data_and_stages", "replicas"):
            self.scores.weight = self.words.weight
        if slip == "spare_layer":
            self.spare = nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens, targets):
        x = self.words(tokens)
        if self.slip == "own_statistics":
            x, self.centre = x - self.centre, x.detach().mean((0, 1))
        return surprise(self.scores(self.last(self.layers(x))), targets)


def surprise(scores, targets):
    return functional.cross_entropy(scores.flatten(0, 1).float(), targets.flatten())


def build(way="replicas", slip=None):
    return Net(way, slip)


def inputs():
    return tuple(torch.randint(WORDS, (2, 8, TOKENS)))


def loss(output):
    return output


def optimizer(model, **settings):
    if not dist.is_initialized():
        return torch.optim.Adam(model.parameters(), **settings)
    from torch.distributed.optim import ZeroRedundancyOptimizer

    if model.module.slip == "own_rate":
        return torch.optim.Adam(model.parameters(), lr=1e-3 * (1 + dist.get_rank()))
    return ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, **settings)


def parallelize(net):
    return globals()[net.way](net)


def share(tensor, dim=0, group=None):
    return tensor.tensor_split(dist.get_world_size(group), dim)[dist.get_rank(group)]


def on_own_samples(group=None):
    return lambda module, tokens, targets: module(
        share(tokens, 0, group), share(targets, 0, group)
    ).backward()


def on_all_samples(module, tokens, targets):
    module(tokens, targets).backward()


def mesh_of(net, *shape, **names):
    return init_device_mesh(net.words.weight.device.type, shape or (dist.get_world_size(),), **names)


def spoil(layer, change):
    layer.register_forward_hook(lambda module, given, output: change(output))


# Data parallelism


def replicas(net):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    last_rank, slip = dist.get_rank() == dist.get_world_size() - 1, net.slip
    if slip == "left_out":
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["last.bias"])
    if slip == "one_without_dropout" and last_rank:
        net.layers[0].drop.p = 0.0
    if slip == "kernel" and last_rank:
        spoil(net.layers[1].first, lambda x: x * 1.0002 if x.dtype == torch.float32 else x)
    if slip in ("dies", "stalls", "raises") and last_rank:
        ends = {"dies": lambda: os.kill(os.getpid(), signal.SIGSEGV), "stalls": lambda: time.sleep(600)}
        spoil(net.layers[1].feed, lambda x: ends[slip]())
    if slip == "lone_collective" and not last_rank:
        spoil(net.layers[1].feed, lambda x: dist.all_reduce(x.detach().clone(), group=lonely))
    lonely = dist.new_group()
    module = nn.parallel.DistributedDataParallel(net)
    if slip == "compressed":
        module.register_comm_hook(None, bf16_compress_hook)

    def step(module, tokens, targets):
        own = slice(0 if slip == "same_samples" else dist.get_rank(), None, dist.get_world_size())
        (early, late), (early_targets, late_targets) = tokens[own].chunk(2), targets[own].chunk(2)
        with module.no_sync():
            (module(early, early_targets) / 2).backward()
            if slip == "never_synchronised":
                return (module(late, late_targets) / 2).backward()
        (module(late, late_targets) / 2).backward()

    return module, step


def shards(net, mesh=None):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = mesh or mesh_of(net)
    narrow = (
        MixedPrecisionPolicy(torch.bfloat16, torch.float32) if net.slip == "mixed" else MixedPrecisionPolicy()
    )
    net.layers[0] = checkpoint_wrapper(net.layers[0])
    for unit in (*net.layers, net):
        fully_shard(unit, mesh=mesh, mp_policy=narrow)
    return net, on_own_samples(mesh.get_group())


def flat_shards(net):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy, device = ModuleWrapPolicy([Layer]), net.words.weight.device
    as_they_were = net.slip in ("original_weights", "spare_layer")
    module = FullyShardedDataParallel(
        net, auto_wrap_policy=policy, device_id=device, use_orig_params=as_they_were
    )
    return module, on_own_samples()


# Tensor parallelism with DTensor


def tensors(net, mesh=None):
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor import parallel as plans

    mesh = mesh or mesh_of(net)
    for layer in net.layers:
        plan = {
            "second": plans.SequenceParallel(),
            "feed": plans.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
            "feed.gate": plans.ColwiseParallel(),
            "feed.rise": plans.ColwiseParallel(),
            "feed.fall": plans.RowwiseParallel(),
        }
        plans.parallelize_module(layer, mesh, plan)
        layer.second.register_forward_pre_hook(lambda module, given: _as_shard(given[0], mesh), prepend=True)
    return net, on_all_samples


def _as_shard(whole, mesh):
    from torch.distributed.tensor import DTensor, Replicate, Shard

    return DTensor.from_local(whole, mesh, [Replicate()]).redistribute(mesh, [Shard(1)])


def shards_of_tensors(net):
    mesh = mesh_of(net, 2, 2, mesh_dim_names=("data", "tensor"))
    return shards(tensors(net, mesh["tensor"])[0], mesh["data"])


def split_loss(net):
    from torch.distributed.tensor import parallel as plans

    plans.parallelize_module(net.scores, mesh_of(net), plans.ColwiseParallel(use_local_output=False))

    def step(module, tokens, targets):
        with plans.loss_parallel():
            module(tokens, targets).backward()

    return net, step


# Written by hand


def summed(tensor):
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


class SumOfValues(torch.autograd.Function):
    forward = staticmethod(lambda context, x: summed(x))
    backward = staticmethod(lambda context, gradient: gradient)


class SumOfGradients(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.view_as(x))
    backward = staticmethod(lambda context, gradient: summed(gradient))


def keep(linear, cut):
    linear.weight = nn.Parameter(cut(linear.weight.detach()).clone())
    if linear.bias is not None and len(linear.bias) != len(linear.weight):
        linear.bias = nn.Parameter(cut(linear.bias.detach()).clone())


class BiasLater(nn.Linear):
    """Gives a partial sum without the bias, which its caller adds after the sum."""

    def forward(self, x):
        return functional.linear(x, self.weight)


def by_hand(net):
    if net.slip == "own_seeds":
        torch.manual_seed(dist.get_rank())
    if net.slip == "other_dropout":
        net.layers[1].drop = nn.Dropout(0.2)
    for number, layer in enumerate(net.layers):
        slip, mixer, feed = net.slip if number else None, layer.mixer, layer.feed
        keep(mixer.qkv, lambda whole: share(whole.unflatten(0, (3, -1)), 1).flatten(0, 1))
        for linear, dim in ((mixer.back, 1), (feed.gate, 0), (feed.rise, 0), (feed.fall, 1)):
            keep(linear, lambda whole, dim=dim: share(whole, dim))
        feed.fall.__class__ = BiasLater
        for part in (mixer, feed):
            if not (slip == "no_sum_of_gradients" and part is feed):
                part.register_forward_pre_hook(lambda module, given: SumOfGradients.apply(*given))
        if slip != "no_sum":
            spoil(mixer, with_gradient.all_reduce if slip == "gradient_summed_too" else SumOfValues.apply)
        narrow = torch.bfloat16 if slip == "narrow_sum" else feed.fall.weight.dtype
        spoil(feed, lambda x, to=narrow, fall=feed.fall: SumOfValues.apply(x.to(to)).to(x.dtype) + fall.bias)
    return net, on_all_samples


def averaged(weights):
    for weight in weights:
        weight.grad = summed(weight.grad) / dist.get_world_size()


def context(net):
    """Each rank has every other token."""
    count, rank = dist.get_world_size(), dist.get_rank()
    places = torch.arange(TOKENS, device=net.words.weight.device)
    gathered = places if net.slip == "mask_order" else places.view(-1, count).t().flatten()

    def attend(q, k, v):
        k, v = (torch.cat(with_gradient.all_gather(each.contiguous()), 2) for each in (k, v))
        for each in (k, v):
            each.register_hook(torch.Tensor.contiguous)  # on gloo, that backward pass misreads other strides
        return functional.scaled_dot_product_attention(q, k, v, places[rank::count, None] >= gathered)

    for layer in net.layers:
        layer.mixer.attend = attend

    def step(module, tokens, targets):
        module(tokens[:, rank::count], targets[:, rank::count]).backward()
        averaged(module.parameters())

    return net, step


def experts(net):
    """Each rank has some experts, numbered anew, and sends its tokens to the ranks that have theirs."""
    count = dist.get_world_size()
    each = EXPERTS // count
    first = each * dist.get_rank()

    def exchange(values, sent, got):
        empty = values.new_empty((sum(got), *values.shape[1:]))
        return with_gradient.all_to_all_single(empty, values.contiguous(), got, sent)

    for layer in net.layers:
        routed = layer.feed
        routed.experts = copy.deepcopy(routed.experts[first : first + each])

        def work(rows, chosen, here=routed.work):
            order = chosen.argsort(stable=True)
            sent = (chosen // each).bincount(minlength=count)
            got = exchange(sent, [1] * count, [1] * count).tolist()
            done = here(*(exchange(part[order], sent.tolist(), got) for part in (rows, chosen)), first)
            if net.slip == "token_dropped" and first:
                done = torch.cat([done[:1] * 0, done[1:]])
            back = exchange(done, got, sent.tolist())
            return back if net.slip == "not_put_back" else back[order.argsort()]

        routed.work = work

    def step(module, tokens, targets):
        on_own_samples()(module, tokens, targets)
        for name, weight in module.named_parameters():
            if "experts" not in name:
                averaged([weight])
            elif net.slip != "experts_not_divided":
                weight.grad /= count

    return net, step


# Pipelines


def stages(net, group=None, data=None):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    is_last = dist.get_rank(group) == 1
    parts = [net.layers[1], net.last, net.scores] if is_last else [net.words, net.layers[0]]
    module, tied = nn.Sequential(*parts), net.words.weight
    stage = PipelineStage(module, dist.get_rank(group), 2, tied.device, group=group)
    schedule = ScheduleGPipe(stage, 2, loss_fn=surprise)

    def step(module, tokens, targets):
        tokens, targets = (share(each, 0, data) if data else each for each in (tokens, targets))
        schedule.step(target=targets) if is_last else schedule.step(tokens)
        if net.slip != "tie_forgotten":
            dist.all_reduce(tied.grad, group=group)
        for weight in module.parameters() if data else ():
            dist.all_reduce(weight.grad.div_(2), group=data)

    def clip(largest):
        norm = summed(sum(weight.grad.double().square().sum() for weight in module.parameters())).sqrt()
        for weight in module.parameters():
            weight.grad *= min(1, largest / norm.item())

    if net.slip == "tie_clipped_twice":
        module.clip_grad_norm_ = clip
    return (net if net.slip == "whole_model" else module), step


def data_and_stages(net):
    mesh = mesh_of(net, 2, 2, mesh_dim_names=("data", "stage"))
    return stages(net, mesh.get_group("stage"), mesh.get_group("data"))
