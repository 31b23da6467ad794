"""The time that pairing by value takes. Also the model file of the chain whose dump is paired."""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from parity_runner import Report, compare
from parity_runner.job import run_job
from parity_runner.worker.pairing.forms import Arrays
from parity_runner.worker.pairing.matching import match
from parity_runner.worker.pairing.tensors import agreement_in
from parity_runner.worker.protocol.schema import Job, Model

WIDTH = 64
REPEATS = 3
ENOUGH = 10  # seconds, for which a short run is repeated
LONG = 30  # seconds, after which a run is not repeated


class Link(nn.Module):
    """Four tensors: its three layers' outputs, and its own."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.linear, self.bend = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU()
        nn.init.normal_(self.norm.weight, 1, 0.2)
        nn.init.normal_(self.norm.bias, 0, 0.2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return 0.9 * x + self.bend(self.linear(self.norm(x)))


def build(tensors: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(*(Link() for _ in range(tensors // 4)))


def inputs() -> torch.Tensor:
    return torch.randn(2, 16, WIDTH, generator=torch.Generator().manual_seed(0))


def both_sides(tensors: int, seed: int) -> tuple[list[np.ndarray], list[np.ndarray], list[int]]:
    """The chain's tensors, the shuffled dump of them, and which tensor each of the dump's arrays is."""
    model, seen = build(tensors, seed), []
    for module in list(model.modules())[1:]:
        module.register_forward_hook(lambda module, args, output: seen.append(output.numpy()))
    with torch.no_grad():
        model.double()(inputs().double())
    # Rounded, and not computed in float32: a chain this deep is chaotic, and would drift beyond any pairing.
    narrow = [each.astype(np.float32) for each in seen]
    order = np.random.default_rng(seed).permutation(tensors).tolist()
    return seen, [narrow[n] if n % 3 else narrow[n].swapaxes(1, 2).copy() for n in order], order


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    """The mean of a few runs' seconds, and the last result.

    A median would leave Python's rare, long garbage collections out of short runs, and not out of long ones.
    """
    seconds = []
    while sum(seconds) < (LONG if len(seconds) < REPEATS else ENOUGH):
        started = time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - started)
    return statistics.mean(seconds), result


def time_match(tensors: int, seed: int) -> float:
    *sides, order = both_sides(tensors, seed)
    arrays = [Arrays([each.shape for each in side], side.__getitem__) for side in sides]
    seconds, pairs = timed(lambda: match(*arrays, agreement_in("float32")))
    right = sum([order[link.theirs.number] for link in links] == [n] for n, links in pairs.items())
    print(f"| `match` alone, {tensors:,} arrays | {seconds:.2f} | {right:,} right pairs |", flush=True)
    return seconds


def time_job(tensors: int, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(model=Model("arrays", path=f"{folder}/dump.npz"), mode="eval", backward=False)
        job.reference.model = Model("file", path=str(Path(__file__)), args={"tensors": tensors, "seed": seed})
        np.savez(job.model.path, **{f"t{n}": array for n, array in enumerate(both_sides(tensors, seed)[1])})
        seconds, report = timed(lambda: Report(run_job(job, None), None))
    pairs = len(report.pairs.dropna(subset=["reference", "candidate"]))
    print(
        f"| Whole job, {tensors:,} arrays | {seconds:.2f} | {report.verdict}, {pairs:,} pairs |", flush=True
    )
    return seconds


class Stage(nn.Module):
    """A layer of GPT-2, with q, k and v apart and weights as [out, in]."""

    def __init__(self, layer: nn.Module, scale: float) -> None:
        super().__init__()
        attention, self.heads, self.scale = layer.attn, layer.attn.num_heads, scale
        parts = zip(attention.c_attn.weight.chunk(3, 1), attention.c_attn.bias.chunk(3), strict=True)
        self.q, self.k, self.v = (linear(*part) for part in parts)
        others = attention.c_proj, layer.mlp.c_fc, layer.mlp.c_proj
        self.o, self.up, self.down = (linear(each.weight, each.bias) for each in others)
        self.n1, self.n2 = layer.ln_1, layer.ln_2

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.n1(x)
        q, k, v = (
            p(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2) for p in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(q * self.scale, k, v, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.n2(x)), approximate="tanh"))


def linear(matrix: torch.Tensor, bias: torch.Tensor) -> nn.Module:
    layer = nn.Linear(*matrix.shape)
    layer.load_state_dict({"weight": matrix.T, "bias": bias})
    return layer


class Rewrite(nn.Module):
    def __init__(self, original: nn.Module, scale: float) -> None:
        """`scale` multiplies the scores of the middle layer."""
        super().__init__()
        self.words, self.places, self.last, middle = (
            original.wte,
            original.wpe,
            original.ln_f,
            len(original.h) // 2,
        )
        self.stages = nn.Sequential(
            *(Stage(h, scale if n == middle else 1) for n, h in enumerate(original.h))
        )

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.last(
            self.stages(self.words(input_ids) + self.places(torch.arange(input_ids.shape[1])[None]))
        )


def time_rewrite(scale: float, seed: int) -> float:
    import transformers

    torch.manual_seed(seed)
    sizes = {"n_embd": 256, "n_layer": 4, "n_head": 4, "n_positions": 64, "vocab_size": 1000}
    sizes |= {"bos_token_id": None, "eos_token_id": None}
    original = transformers.GPT2Model(transformers.GPT2Config(**sizes, use_cache=False)).eval()
    for weight in original.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    port, tokens = Rewrite(copy.deepcopy(original), scale).eval(), torch.randint(1000, (2, 32))
    seconds, report = timed(lambda: compare(port, tokens, reference_model=original))
    name = f"Rewrite of {sum(w.numel() for w in port.parameters()) / 1e6:.1f} M weights, scale {scale}"
    place = f" in `{report.culprit_module}`" if report.culprit_module else ""
    print(f"| {name} | {seconds:.2f} | {report.verdict}{place} |", flush=True)
    return seconds


def run_speed(seed: int) -> None:
    print("| What | Mean seconds | Result |\n|---|---|---|")
    job, few, many = time_job(2000, seed), time_match(2000, seed), time_match(20_000, seed)
    passing, failing = time_rewrite(1, seed), time_rewrite(1.01, seed)
    print("\n| Ratio | Measured | Aim |\n|---|---|---|")
    print(f"| Pairing to the whole job | {few / job:.2f} | under 0.1 |")
    print(f"| 20,000 arrays to 2,000 | {many / few:.1f} | about 10 |")
    print(f"| Failing to passing | {failing / passing:.1f} | at most 2 |")
