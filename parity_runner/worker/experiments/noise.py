"""How much error honest rounding causes in a call, found by imitating it in float64.

Every op's result is jittered, once by a small amount and once by twice that in the same direction.
Exact ties break alike in both runs, so the difference between them holds only the noise.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from ..base.statistics import measure
from ..base.tensors import dense, is_inexact
from ..passes.pair import Pair
from ..passes.replayer import Replayer
from ..passes.single_call import SingleCall
from ..protocol.formats import FORMATS, STATISTICS
from ..protocol.keys import CallId, Key
from .jitter import GENTLE, Jitter


def noise_of_sum(
    scope: SingleCall, target: dict[str, Any], precision: dict[str, Any], seed: int
) -> dict[str, float] | None:
    """For a gradient whose whole error comes from adding recorded shares up. Nothing need run again.

    Its users may lie all over the model, and no smaller call than that would repeat the sum.
    """
    recording, key = scope.recording, Key(*target["key"])
    entry = recording.entries.get(key, {})
    shares = [Key(*share) for share in entry.get("shares", ())]
    if len(shares) < 2 or entry["hooked_by"]:
        return None
    jitter = Jitter(scope.call_id, precision, GENTLE, seed)
    exact = jittered = torch.zeros(entry["shape"], dtype=torch.float64)
    for share in (recording[share].double() for share in shares):
        exact, jittered = exact + share, jitter.jittered(jittered + jitter.jittered(share))
    error, sample = (
        measure(side, exact, target["dtype"], scales=target["scales"]) for side in (recording[key], jittered)
    )
    if not math.isclose(error["rms"], target["rms"], rel_tol=0.01):
        return None
    return {name: sample[name] * precision["unit"] / GENTLE for name in STATISTICS}


def sample_noise(
    scope: SingleCall,
    call: CallId | None,
    targets: list[dict[str, Any]],
    precision: dict[str, Any],
    amplitude: float | None,
    seed: int,
) -> list[dict[str, float] | None]:
    """One draw of the noise in each target tensor of `call`, which lies in `scope`, or of any call there.

    With no `amplitude` the jitter is gentle and the result is scaled to the precision. With one, the
    jitter really is that large, and may flip decisions. A target that the scope alone does not
    reproduce gets None.
    """
    wanted = {Key(*target["key"]): target for target in targets}
    backward = any(target["phase"] == "backward" for target in targets)
    size = amplitude or GENTLE
    first: dict[Key, torch.Tensor] = {}
    found: dict[Key, dict[str, float]] = {}

    def is_wanted(pair: Pair) -> bool:
        return pair.key in wanted and not pair.problem and is_inexact(pair.computed)

    def keep(pair: Pair) -> None:
        if is_wanted(pair):
            first[pair.key] = dense(pair.computed).double().clone()

    def subtract(pair: Pair) -> None:
        if not is_wanted(pair) or pair.key not in first or pair.recorded is None:
            return
        target, once = wanted[pair.key], first.pop(pair.key)
        noise = dense(pair.computed).double() - once
        # Jitter moves an element off its pole, and its noise would then swamp all the others.
        unjudged = (noise != noise) | ~(pair.recorded.to(noise.device).double().abs() < math.inf)
        noise.masked_fill_(unjudged, 0)
        once.masked_fill_(unjudged, 0)
        truth = once if amplitude else once - noise
        if not amplitude:
            error = measure(pair.recorded, truth, target["dtype"], scales=target["scales"])["rms"]
            if error > 4 * target["rms"] + 64 * precision["unit"] and error > 1e-9:
                return
        gain = 1.0 if amplitude else precision["unit"] / GENTLE
        sample = measure(truth + noise, truth, target["dtype"], scales=target["scales"])
        found[pair.key] = {name: sample[name] * gain for name in STATISTICS}
        if not amplitude and sample["rms"] > sample["signal"] / 8:
            # So faint a jitter changes only a value that is all round-off. It is then a sample of the
            # kernel's own noise, even from terms that cancel whatever the inputs are.
            own = measure(truth * 2, truth, target["dtype"], scales=target["scales"])
            gain = precision["unit"] / FORMATS["float64"].unit
            found[pair.key] = {name: max(size, own[name] * gain) for name, size in found[pair.key].items()}

    for multiple, on_pair in ((1, keep), (2, subtract)):
        jitter = Jitter(call, precision, size * multiple, seed)
        scope.run(Replayer(scope.recording, on_pair, jitter.at_boundary), backward, jitter.within)
    return [found.get(key) for key in wanted]
