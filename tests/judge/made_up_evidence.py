"""Evidence just within and just beyond each limit that no stored decision comes near. Errors are in units."""

from collections.abc import Callable
from typing import NamedTuple

from parity_runner.judge.combine import Judged, combine
from parity_runner.judge.derivatives import assess_masks
from parity_runner.judge.evidence import Finding, Observation
from parity_runner.judge.formulas import spoilt_by_anchoring, trusted
from parity_runner.judge.gaps import gaps_of_nans
from parity_runner.judge.policy import Rule, assess
from parity_runner.judge.suspect import Suspect
from parity_runner.judge.updates import swallowing
from parity_runner.judge.wiped_out import assess_effect, is_wiped_out, suddenly_lost
from parity_runner.worker.protocol.formats import FLOAT32_UNIT, Precision
from parity_runner.worker.protocol.keys import CallId, Key
from parity_runner.worker.protocol.measurements import (
    Counterpart,
    InheritedError,
    MaskCheck,
    Measurement,
    SharedNan,
    UpdateRow,
)
from parity_runner.worker.protocol.messages import Pairing
from parity_runner.worker.protocol.records import Cast

CALIBRATED = Rule("calibrated", 1.0, None, None)
CALL = CallId("layer", 0)
OUTPUT = Key(*CALL, "output", "0")
ROUNDING, ORDER, FLIPPED = (("round_off", c) for c in ("rounding", "summation_order", "flipped_decision"))
NARROWING, ACCUMULATOR, UNSTABLE, QUANTIZATION = (
    ("precision_loss", cause) for cause in ("narrowing", "accumulator", "unstable", "quantization")
)
SLIP, SMALL_SLIP = ("mismatch", "other_formula"), ("round_off", "other_formula")
WRONG, UNTRIED = ("mismatch", "wrong_value"), ("inconclusive", "untried")


def size(rms, peak=None, bias=0, **more):
    return {"rms": rms, "peak": rms if peak is None else peak, "bias": bias, "bulk": 0, "grid": 1, **more}


def in_units(figures, unit):
    scaled = {name: figures[name] * unit for name in ("rms", "peak", "bias", "bulk", "grid")}
    defaults = {"max_abs": scaled["peak"], "signal": 1, "persistence": 0, "overflowed_in": None}
    return {**defaults, **figures, **scaled}


def answer(seen, results, rule=CALIBRATED):
    """An experiment's last result comes again if more are asked for. One that has none cannot be done."""
    while not isinstance(asked := assess(seen, rule, []), Finding):
        known = results.get(asked.name, [None])
        seen.experiments.setdefault(asked.name, []).append(known[min(seen.tries(asked), len(known) - 1)])
    return asked.verdict, asked.cause


def judged(error, dtype="float32", role="output", elements=1000, lasts=None, cut=None, seen=None, **results):
    """`lasts` is the share of the error that is still there after a nudge, which leaves it as large."""
    precision = Precision.of(dtype)
    results = {"noise": [size(1)], **results}
    if lasts is not None:
        results["nudged"] = [{**error, "persistence": lasts}]
    figures = in_units(error, precision.unit)
    errors = {name: figures[name] for name in ("rms", "bias", "peak", "bulk")}
    measured = Measurement(False, figures["peak"], signal=1, share_cut=cut, **errors)
    phase = "forward" if role == "output" else "backward"
    observation = Observation(
        Key(*CALL, role, "0"), CALL, phase, precision, measured, shape=[elements], **seen or {}
    )
    return answer(
        observation, {n: [in_units(r, precision.unit) for r in each] for n, each in results.items()}
    )


def is_spoilt(times_free_error):
    measured = Measurement(False, 1.0, rms=1e-3 * times_free_error)
    seen = Observation(OUTPUT, CALL, "forward", Precision.of("float32"), measured)
    return bool(
        spoilt_by_anchoring(Pairing(None, counterparts=[Counterpart(OUTPUT, [OUTPUT], error=1e-3)]), [seen])
    )


def has_the_same_factor(trials_rms):
    measured = Measurement(False, 1.0, rms=1.0, bias=1.0)
    seen = Observation(OUTPUT, CALL, "backward", Precision.of("bfloat16"), measured, shape=[8])
    return Suspect(seen, 1.0)._has_the_same_factor({"rms": trials_rms, "bias": 1.0})


def wiped_out(signal, effect):
    measured, blind = Measurement(False, 1.0, rms=1.0, signal=signal), Finding("inconclusive", "unseen")
    seen = Observation(OUTPUT, CALL, "forward", Precision.of("float32"), measured)
    return (assess_effect(seen, blind, effect) if is_wiped_out(seen, blind) else blind).verdict


def is_lost_after(earlier):
    return any(suddenly_lost([InheritedError(OUTPUT, error, signal=1) for error in (earlier, 0.4)]))


def integers(differing, **near_ties):
    measured = Measurement(False, 1.0, exact=True, differing=differing)
    seen = Observation(OUTPUT, CALL, "forward", Precision.of("float32"), measured, shape=[1000])
    seen.decisions_shared = False
    return answer(seen, {"near_ties": [near_ties or None]})


def formulas(error, conditioning=1, flips=None):
    """A gradient's difference in float64, in float32's units. `flips` is their harm, if there can be any."""
    measured = Measurement(False, 1.0, rms=error * FLOAT32_UNIT, signal=1)
    seen = Observation(Key(*CALL, "grad_input", "0"), CALL, "backward", Precision.of("float32"), measured)
    seen.decisions_shared = flips is None
    results = {"noise": conditioning, "flips": flips or 0}
    results = {name: [in_units(size(each), FLOAT32_UNIT)] for name, each in results.items()}
    return answer(seen, results, CALIBRATED.between_formulas)


def places_a_difference(error, in_results):
    return bool(
        trusted(Pairing(None, 1.0, in_results, counterparts=[Counterpart(OUTPUT, [OUTPUT], error=error)]))
    )


def long_sum(error, terms=2**20, sparse=None, off_by=0):
    """Its error lasts, but not in short sums. `off_by` is its error on integers."""
    integer = [size(0, countable=True, max_abs=off_by)]
    return judged(error, lasts=1, seen={"terms": terms}, sparse=[sparse or size(1)], integer=integer)


def after_nudges(error, *lasts):
    """Of a million elements, of which hundreds at least are in error."""
    return judged(error, elements=10**6, nudged=[{**error, "persistence": each} for each in lasts])


def in_spots(*significance):
    """An error within the noise, whose worst elements are as wrong on other data."""
    integer = [size(1, countable=False, spots_predicted=each, spots_found=each) for each in significance]
    return judged(size(10, 240), noise=[size(1, 100)], integer=integer, rounded=[size(10, 240)])


def one_factor(error, noise_bias=0):
    return judged(size(error, bias=error), "bfloat16", lasts=1, noise=[size(10, bias=noise_bias)])


def opaque(error, *flips):
    return judged(size(error), seen={"is_opaque": True}, **{"flips": list(map(size, flips))} if flips else {})


def racing(off_by):
    seen = {"terms": 10**4, "distinct": 2, "spread": in_units(size(100), FLOAT32_UNIT)}
    return judged(size(100), lasts=0, seen=seen, integer=[size(0, countable=True, max_abs=off_by)])


def with_blind_tensors(count):
    seen = Observation(OUTPUT, CALL, "forward", Precision.of("float32"), shape=[1])
    findings = [Finding("inconclusive", "unseen")] * count + [Finding(*ROUNDING)] * (100 - count)
    return combine([Judged(seen.key, CALL, "forward", finding, seen) for finding in findings])[:2]


def with_nans(share):
    return [gap.finding.cause for gap in gaps_of_nans(SharedNan(CALL, "forward", False, share, 0), "")]


class Limit(NamedTuple):
    name: str
    answer_for: Callable
    expected: dict  # by argument

    def holds(self):
        return all(self.answer_for(value) == answer for value, answer in self.expected.items())


LONG = {"terms": 10**6, "reduction": 10}


def swallows(lost):
    row = UpdateRow("weight", "update", "", [100], "bfloat16", Measurement(False, 0), 0, 1, 0, 100, lost)
    return bool(swallowing([row]))


LIMITS = [
    Limit(
        "an error in the worst elements alone has to outlast three nudges",
        lambda lasts: after_nudges(size(5, 185), *lasts),
        {(0.69, 0.23): ORDER, (1, 1, 0.23): ORDER, (1, 1, 1): WRONG},
    ),
    Limit(
        "an error all over has to outlast only one",
        lambda x: after_nudges(size(x, 185), 1, 0.23),
        {30: ORDER, 34: WRONG},
    ),
    Limit("the screen of a long sum", lambda x: judged(size(x), seen=LONG), {90: ROUNDING, 100: ORDER}),
    Limit(
        "an error that another sample of the noise may reach",
        lambda x: judged(size(x), noise=[size(1), size(1000)]),
        {900: ROUNDING, 1000: WRONG},
    ),
    Limit(
        "too few elements to trust one sample",
        lambda x: judged(size(2000), elements=x, noise=[size(1), size(1000)]),
        {15: ROUNDING, 16: WRONG},
    ),
    Limit(
        "samples of a single number's noise",
        lambda x: judged(size(500), elements=1, noise=[size(20)] * x + [size(1000)]),
        {15: ROUNDING, 16: WRONG},
    ),
    Limit("one factor from rounded constants", one_factor, {7.5: ROUNDING, 8.5: WRONG}),
    Limit("noise that is one factor itself", lambda x: one_factor(12, x), {2.6: ROUNDING, 2.4: WRONG}),
    Limit(
        "the worst element of a transform",
        lambda x: judged(size(40, x), lasts=0),
        {2000: ORDER, 2100: NARROWING},
    ),
    Limit(
        "another algorithm's worst element",
        lambda x: judged(size(40, x), lasts=0, noise=[size(1, 1000)]),
        {23000: ORDER, 25000: NARROWING},
    ),
    Limit("a heavy tail", lambda x: judged(size(1, x), "bfloat16", lasts=0), {60: ORDER, 70: WRONG}),
    Limit("stagnation", lambda x: long_sum(size(x)), {30000: ORDER, 35000: ACCUMULATOR}),
    Limit("stagnation in few elements", lambda x: long_sum(size(500, x)), {3900: ORDER, 4100: ACCUMULATOR}),
    Limit("an exact count", lambda x: long_sum(size(35000), off_by=x), {0.015: ACCUMULATOR, 0.016: WRONG}),
    Limit(
        "one short sum that cancels",
        lambda x: long_sum(size(1000, x), terms=4096, sparse=size(1, x)),
        {1900: ACCUMULATOR, 2100: WRONG},
    ),
    Limit("samples of flips", lambda x: opaque(1e4, *[100] * x, 1e4), {3: FLIPPED, 4: WRONG}),
    Limit("the margin over flips", lambda x: opaque(x, 1000), {4900: FLIPPED, 5100: WRONG}),
    Limit("flips that were not tried", lambda x: opaque(x / FLOAT32_UNIT), {0.09: UNTRIED, 0.11: WRONG}),
    Limit(
        "a sample that flipped nothing",
        lambda x: judged(size(600), lasts=1, seen={"decisions_shared": False}, flips=[size(x)]),
        {130: FLIPPED, 125: WRONG},
    ),
    Limit(
        "a gradient that went to an equal",
        lambda x: judged(size(1e4, x / FLOAT32_UNIT), role="grad_input", lasts=1, ties=[size(0)]),
        {0.11: FLIPPED, 0.09: WRONG},
    ),
    Limit(
        "integers that no jitter reached", lambda x: integers(100, unexplained=x), {25: FLIPPED, 26: WRONG}
    ),
    Limit("integers against one jitter", lambda x: integers(100, flipped=x), {15: FLIPPED, 14: WRONG}),
    Limit("integers that were not tried", integers, {50: UNTRIED, 51: WRONG}),
    Limit(
        "an error that rounding each op repeats",
        lambda x: judged(size(1e6), lasts=1, rounded=[size(x)]),
        {6e4: UNSTABLE, 6.5e4: WRONG},
    ),
    Limit(
        "an error that the call makes alone",
        lambda x: judged(size(200), nudged=[size(1)], same=[size(x)]),
        {52: ORDER, 48: UNTRIED},
    ),
    Limit("the same spots", in_spots, {15: ROUNDING, 17: WRONG}),
    Limit("trials for the same spots", lambda x: in_spots(*[0] * x, 17), {3: ROUNDING, 2: WRONG}),
    Limit(
        "results cut toward zero",
        lambda x: judged(size(1, bias=0.7), cut=x),
        {0.97: ROUNDING, 0.98: ("precision_loss", "truncation")},
    ),
    Limit(
        "a cast",
        lambda x: judged(size(x), lasts=1, seen={"cast": Cast("float16", "aten._to_copy", None)}),
        {65000: NARROWING, 66000: WRONG},
    ),
    Limit(
        "a coarser grid",
        lambda x: judged(size(2.6, 3.9, grid=x, grid_values=100), "bfloat16", lasts=0),
        {2: ORDER, 4: NARROWING},
    ),
    Limit(
        "conditioning", lambda x: judged(size(1e4), lasts=0, noise=[size(x)]), {7.5: NARROWING, 8.5: UNSTABLE}
    ),
    Limit(
        "quantised weights",
        lambda x: judged(size(x), lasts=1, seen={"weight_error": 0.004}),
        {5e5: QUANTIZATION, 6e5: WRONG},
    ),
    Limit(
        "quantised inputs",
        lambda x: judged(size(1e5), lasts=x, seen={"weight_error": 0.0}),
        {0: QUANTIZATION, 1: WRONG},
    ),
    Limit("the same formula", formulas, {2e-4: ROUNDING, 3e-4: SMALL_SLIP, 31: SMALL_SLIP, 33: SLIP}),
    Limit("a slip, magnified", lambda x: formulas(x, 1e6), {200: ROUNDING, 2.4e6: SMALL_SLIP, 2.6e6: SLIP}),
    Limit("a slip that flips decisions", lambda x: formulas(x, flips=1e3), {4900: SMALL_SLIP, 5100: SLIP}),
    Limit("a gross difference inside", lambda x: places_a_difference(x, 1e-9), {0.009: True, 0.011: False}),
    Limit("one that is undone", lambda x: places_a_difference(1, x), {0.009: False, 0.011: True}),
    Limit(
        "a swamped sum that could not be tried",
        lambda x: judged(
            size(x, bias=x),
            role="param_grad",
            elements=1,
            noise=[size(1.4e6, bias=1.4e6)],
            seen={"terms": 2048, "reduction": 2048},
        ),
        {4e6: UNTRIED, 4.4e6: ("inconclusive", "unseen")},
    ),
    Limit("one factor in few elements, amid a trial's noise", has_the_same_factor, {1.4: True, 1.5: False}),
    Limit("an anchor that does harm", is_spoilt, {3.9: False, 4.1: True}),
    Limit("atomic adds", racing, {0: ("nondeterministic", "summation_order"), 1: ("mismatch", "race")}),
    Limit("blind tensors", with_blind_tensors, {50: ROUNDING, 51: ("inconclusive", "unseen")}),
    Limit(
        "true values to wipe out",
        lambda x: wiped_out(x, 1),
        {0.9e-4: "inconclusive", 1.1e-4: "precision_loss"},
    ),
    Limit(
        "a tensor that matters", lambda x: wiped_out(1, x), {0.9e-3: "inconclusive", 1.1e-3: "precision_loss"}
    ),
    Limit("a sudden loss", is_lost_after, {0.039: True, 0.041: False}),
    Limit("swallowed updates", swallows, {50: False, 51: True}),
    Limit("shared NaNs", with_nans, {0.5: [], 0.51: ["shared_nan"]}),
    Limit(
        "a steady error with dropout on",
        lambda x: assess_masks(MaskCheck(0.01, [0.4, x], [0, 0])).cause,
        {0.49: "redrawn", 0.51: "unseen"},
    ),
]
