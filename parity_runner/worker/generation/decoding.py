"""Running a model's own generate(): as its user does, and again on the tokens that it then chose."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace
from typing import Any, Callable, NamedTuple

import torch

from ..arithmetic.unquantized import Unquantized
from ..base import compat, devices
from ..base.recording import Writer
from ..base.tensors import on_cpu
from ..models.text import is_encoder_decoder
from ..observe.observer import Listener, Observer
from ..observe.results import Results
from ..passes.ledger import Strays
from ..passes.replayer import recorded_epsilon_dtype
from ..protocol import trace
from ..protocol.errors import SetupError
from ..protocol.formats import FORMATS
from ..protocol.generation import DECODED, WIDENED
from ..protocol.keys import ROOT, CallId
from ..protocol.records import Distinct, Runs
from ..protocol.tokens import Continuation
from ..step.failure import failure_of
from ..step.scoring import LOGITS, prompts_in, rows_in
from ..step.step import Stepper
from .pieces import SCORES, PieceRecorder, Pieces

_GREEDY = {"do_sample": False, "num_beams": 1, "penalty_alpha": None, "guidance_scale": None}
_OTHER_KIND = "generate.tokens needs a model with transformers' generate()"
_OWN_LOOP = "It is called as transformers' is. Check a decoding loop of your own with reference.model."


class Generated(NamedTuple):
    chosen: torch.Tensor  # by row and step
    continuations: list[Continuation]
    results: Results  # with the scores as the one output


@dataclass(frozen=True)
class Decoder(Stepper):
    """A stepper for generate(), in which the model is called many times, and just as it is."""

    is_unquantized: bool = False

    def _in_parts(self, model: Callable[..., Any]) -> Callable[..., Any]:
        return model

    @property
    def prompts(self) -> dict[str, Any]:
        return prompts_in(self.placed.model, *self.placed.fresh_batch()[:2])

    def generate(self, observer: Observer | None, chosen: torch.Tensor | None) -> Generated:
        """With `chosen`, each step goes on from those tokens, whatever it scores."""
        placed, prompts, asked = self.placed, self.prompts, self.placed.job.generate
        model: Any = placed.model
        options = {**_GREEDY, **asked.args, "max_new_tokens": asked.tokens}
        if chosen is not None:
            options["logits_processor"] = [_choosing(chosen)]
        placed.reset(model)
        with self.conditions(model, observer, [Unquantized()] * self.is_unquantized), torch.no_grad():
            self.journal.write(call=[ROOT, 0], phase="forward")
            with compat.autocast(placed.device, placed.setup.autocast):
                output = model.generate(
                    **prompts, **options, return_dict_in_generate=True, output_logits=True
                )
            devices.of(placed.device).finish_step()
        if not getattr(output, LOGITS, None):
            raise SetupError(f"{_OTHER_KIND}. This one gives no logits for output_logits=True.")
        generated = self._read(on_cpu(output.sequences), output.logits, rows_in(prompts))
        if chosen is not None and not torch.equal(generated.chosen, chosen):
            raise SetupError(f"{_OTHER_KIND}. This one cannot be given its tokens by a logits_processor.")
        return generated

    def _read(self, sequences: torch.Tensor, logits: Any, prompts: int) -> Generated:
        model: Any = self.placed.model
        given, chosen = sequences[:, : -len(logits)], sequences[:, -len(logits) :]
        usual = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        ends = self.placed.job.generate.args.get("eos_token_id", usual)
        continuations = []
        for row, tokens in enumerate(chosen.tolist()):
            is_end = (token in (ends if isinstance(ends, (list, tuple)) else [ends]) for token in tokens)
            count = next((place for place, ended in enumerate(is_end, 1) if ended), len(tokens))
            start = given[row].tolist() if is_encoder_decoder(model) else []
            continuations.append(Continuation(row * prompts // len(chosen), start, tokens[:count]))
        scores = [step[row] for row, each in enumerate(continuations) for step in logits[: len(each.tokens)]]
        output = {LOGITS: on_cpu(torch.stack(scores))}
        return Generated(
            chosen, continuations, Results(output, lambda value: CallId(ROOT, 0), lambda name: None)
        )

    def record(self, folder: str, chosen: torch.Tensor) -> Generated:
        placed = self.placed
        with Writer(folder, placed.job.max_trace_gb) as writer:
            recorder = _Following(writer, self.followed) if self.followed else PieceRecorder(writer)
            observer = self.observer(recorder, ())
            generated = self.generate(observer, chosen)
            recorder.finish(observer.calls)
            writer.add(SCORES, generated.results.tensors[SCORES], owner=CallId(ROOT, 0))
            writer.note(
                dtype=placed.dtype, device=placed.device.type, quantized=placed.quantized, saw_ops=True
            )
            writer.note(continuations=generated.continuations, chosen=chosen.tolist())
            writer.note(has_draws=recorder.has_draws, recomputes=recorder.recomputes)
            writer.note(is_unquantized=self.is_unquantized, complete=True)
        return generated


class _Following(PieceRecorder):
    def __init__(self, writer: Writer, followed: Any) -> None:
        super().__init__(writer)
        self._followed = followed

    def epsilon_dtype(self, call: Any) -> str | None:
        return recorded_epsilon_dtype(self._followed, call)


def _choosing(chosen: torch.Tensor) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    steps = iter(chosen.split(1, 1))

    def choose(so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        tokens = next(steps, chosen[:, -1:]).clamp(0, scores.size(1) - 1)  # padding may be no token
        return torch.full_like(scores, -math.inf).scatter(1, tokens.to(scores.device), 0)

    return choose


class DecodingRuns:
    """The candidate's runs. The first has nothing attached, and chooses the tokens for all others."""

    def __init__(self, decoder: Decoder, folder: str) -> None:
        self._decoder, self._folder, self._runs = decoder, folder, Runs(True, [trace.LAYERS])

    def run(self) -> Runs:
        decoder, model = self._decoder, self._decoder.placed.model
        if not callable(getattr(model, "generate", None)):
            raise SetupError(f"{_OTHER_KIND}, and {type(model).__name__} has none.")
        # If the candidate crashes, the reference tries as many tokens, to see whether any model could.
        tokens, start = [0] * (decoder.placed.job.generate.tokens or 1), [0] * is_encoder_decoder(model)
        self._leave([Continuation(row, start, tokens) for row in range(rows_in(decoder.prompts))])
        plain = self._stage(trace.PLAIN, "generating", lambda: decoder.generate(None, None))
        if plain is None:
            self._locate_crash()
            return self._runs
        self._leave(plain.continuations)
        with Writer(os.path.join(self._folder, trace.PLAIN)) as writer:
            writer.add(SCORES._replace(module=ROOT), plain.results.tensors[SCORES])
        folder = os.path.join(self._folder, DECODED)
        recorded = self._stage(
            trace.LAYERS, "recording each step", lambda: decoder.record(folder, plain.chosen)
        )
        if recorded:
            self._repeat(plain, recorded, Pieces(folder))
        return self._runs

    def _leave(self, continuations: list[Continuation]) -> None:
        """A recording with no calls, which stands unless the reference can write a better one."""
        with Writer(os.path.join(self._folder, trace.LAYERS)) as writer:
            writer.note(continuations=continuations)

    def _stage(self, name: str, activity: str, run: Callable[[], Generated]) -> Generated | None:
        found: list[Generated] = []
        self._decoder.journal.begin(activity)
        self._decoder.journal.write(stage=name)
        failure = failure_of(self._decoder, lambda: found.append(run()))
        if failure:
            self._runs.failures[name] = failure
        return next(iter(found), None)

    def _locate_crash(self) -> None:
        observer = self._decoder.observer(Listener(), ())
        self._stage(trace.LAYERS, "recording each step", lambda: self._decoder.generate(observer, None))
        if not observer.calls:
            error = self._runs.failures[trace.PLAIN].last_line
            hint = " Check generate.args." if self._decoder.placed.job.generate.args else ""
            raise SetupError(f"generate() raises before it runs the model.{hint} {error}\n{_OWN_LOOP}")

    def _repeat(self, plain: Generated, recorded: Generated, pieces: Pieces) -> None:
        runs, repeats, observed = self._runs, self._decoder.placed.job.repeats, recorded.results.digests()
        strays, digests = Strays(pieces, observed), [plain.results.digests()]
        strays.add("the unobserved run", plain.results, digests[0], False)
        # The observed run counts as one of the repeats, unless observing may be what changed the bits.
        wanted = repeats - 1 if digests[0] == observed else repeats
        for name in (f"repeat {number} of {wanted}" for number in range(2, wanted + 1)):
            again = self._stage(
                trace.PLAIN, f"running {name}", lambda: self._decoder.generate(None, plain.chosen)
            )
            if again is None:
                return
            digests.append(again.results.digests())
            strays.add(name, again.results, digests[-1], False)
        values = len({each[SCORES] for each in digests})
        runs.runs, runs.strays = repeats, list(strays.rows.values())
        runs.distinct = [Distinct(SCORES, values)] if values > 1 else []


def decode_widened(decoder: Decoder, folder: str) -> bool:
    own, into = Pieces(os.path.join(folder, DECODED)), os.path.join(folder, WIDENED)
    chosen = torch.tensor(own.decoded.chosen)
    decoders = [replace(decoder, is_unquantized=True)] * own.quantizes + [decoder]
    for each in () if own.decoded.has_draws else [way for one in decoders for way in one.ways_to_follow(own)]:
        if not failure_of(each, lambda: each.record(into, chosen)):  # noqa: B023
            dtype = Pieces(into).narrowest
            return dtype == "float64" or FORMATS[dtype].unit < FORMATS[own.narrowest].unit
    return False
