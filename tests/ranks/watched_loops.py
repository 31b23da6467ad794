"""Run on each rank: watch some loops, and print each report's verdict as a line of JSON."""

import contextlib
import copy
import json
import sys

import spread_lm
import torch
import torch.distributed as dist
from torch import nn

import parity_runner


class Scores(spread_lm.Net):
    """The loop computes the loss."""

    def forward(self, tokens):
        return self.scores(self.last(self.layers(self.words(tokens))))


def own_samples(step, group=None):
    """Each rank's samples have another length."""
    rank = dist.get_rank(group)
    seeded = torch.Generator().manual_seed(100 * step + rank)
    return torch.randint(spread_lm.WORDS, (2, 3, spread_lm.TOKENS + 2 * rank), generator=seeded)


def all_samples(step):
    return torch.randint(
        spread_lm.WORDS, (2, 3, spread_lm.TOKENS), generator=torch.Generator().manual_seed(step)
    )


def clip_locally(module):
    nn.utils.clip_grad_norm_(module.parameters(), 0.01)


def trained(way, slip, watching):
    torch.manual_seed(0)
    net = Scores(way, slip)
    plain = copy.deepcopy(net)
    module = getattr(spread_lm, way)(net)[0]
    if slip == "divided_twice":
        net.layers[1].set_force_sum_reduction_for_comms(True)
        net.layers[1].set_gradient_divide_factor(2.0 * dist.get_world_size())
    if slip == "last_layer":
        spread_lm.spoil(net.scores, lambda x: x + 0.01)
    optimizer = torch.optim.AdamW(
        module.parameters(), 1e-3 + (slip == "own_rate") * dist.get_rank(), foreach=False
    )
    samples = own_samples if way in ("replicas", "shards") else all_samples
    keys = {"reference_model": plain} if watching == "plain" else {}
    context = (
        parity_runner.watch(module, at_steps=[1 if slip in ("bypassed", "own_rate") else 2], **keys)
        if watching
        else None
    )
    with context or contextlib.nullcontext():
        for step in range(3):
            for part in range(2):
                tokens, targets = samples(2 * step + part)
                with torch.autocast("cpu", enabled=slip == "autocast"):
                    scores = (net if slip == "bypassed" else module)(tokens)
                (spread_lm.surprise(scores, targets) / 2).backward()
            if way in ("replicas", "shards") or slip == "clips_locally":
                clip_locally(module)
            optimizer.step()
            optimizer.zero_grad()
    bits = [getattr(w, "to_local", w.detach)().detach().numpy().tobytes() for w in module.parameters()]
    return context and context.reports, bits


if __name__ == "__main__":
    store, rank, count, *jobs = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=int(count))
    for job in jobs:
        way, slip, watching = job.split(":")
        (report,), bits = trained(way, slip or None, watching)
        row = report.runs.iloc[0]
        found = {name: getattr(report, name) for name in ("verdict", "culprit_module", "culprit_phase")}
        is_untouched = bits == trained(way, slip or None, None)[1]
        print(
            json.dumps(
                {
                    "job": job,
                    **found,
                    "is_untouched": is_untouched,
                    "summary": row.summary,
                    "notes": list(row.notes),
                }
            )
        )
    dist.destroy_process_group()
