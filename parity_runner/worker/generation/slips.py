"""Whether decoding in float64 gives a plain pass's scores, and if not, where the two part.

The scores decide. A tensor may rightly differ, as rotary angles do where padding shifts all positions alike.
"""

from __future__ import annotations

import functools
import os
from dataclasses import replace
from typing import Sequence

from ..models.text import is_encoder_decoder
from ..protocol import thresholds
from ..protocol.generation import DECODED, WIDENED, InFloat64, Slip, Spot, SurveyWidened
from ..protocol.keys import ROUNDS_TO_INTEGERS, module_name
from ..step.step import Stepper
from .pieces import Pieces
from .survey import Row, Survey


def survey_widened(stepper: Stepper, request: SurveyWidened) -> InFloat64 | None:
    """Try exact agreement first. A difference that a float32 constant explains is then let through."""
    pieces = Pieces(os.path.join(request.trace, WIDENED))
    loosest = thresholds.SAME_IN_PIECES[pieces.narrowest]
    for tolerance in (thresholds.EXACT_IN_PIECES, loosest) if pieces.narrowest == "float64" else (loosest,):
        survey = Survey(pieces, functools.partial(_agrees, tolerance, request.excused))
        if survey.run(stepper):
            return None
        wrong = [row for row in survey.scores if row.distance > tolerance]
        origin = _origin(survey, wrong[0]) if wrong else None
        if origin is None or origin.distance > loosest:
            break
    agreeing = [row.key for row in survey.rows if row.is_taken]
    if origin is None:
        return InFloat64(agreeing, None)
    own = survey.rows_of_scores(Pieces(os.path.join(request.trace, DECODED)))[wrong[0].continuation]
    is_ours = own.distance < thresholds.LITTLE_OF_IT * wrong[0].distance  # only our widening has the error
    is_quantized = ROUNDS_TO_INTEGERS in pieces.call(origin.owner).ops and not pieces.decoded.is_unquantized
    if is_ours or is_quantized:
        return None
    return InFloat64(agreeing, _slip(stepper, survey, origin, wrong))


def _agrees(tolerance: float, excused: Sequence[str], row: Row) -> bool:
    return row.distance <= tolerance or (row.is_float and module_name(row.owner) in excused)


def _origin(survey: Survey, scores: Row) -> Row:
    """The first tensor that differs, among those from which the scores come with no right one between."""
    rows = [row for row in survey.rows if row.continuation == scores.continuation and row.node is not None]
    is_right = {row.node: row.is_taken for row in rows}  # as it was last seen
    nodes, behind = survey.flow.nodes, set(survey.flow.outputs.values())
    for number in reversed(range(len(nodes))):
        if number in behind and not is_right.get(number):
            behind.update(nodes[number].parents)
    differing = [row for row in rows if row.node in behind and not row.is_taken]
    # A table that differs in the prompt already may be only shifted. Whoever uses it wrongly is named then.
    in_step = (row for row in differing if row.token == scores.token and (row.token > 1 or not row.is_table))
    return next(in_step, None) or next((row for row in differing if not row.is_table), scores)


def _slip(stepper: Stepper, survey: Survey, origin: Row, wrong: Sequence[Row]) -> Slip:
    key, call = origin.key, survey.calls[origin.owner]
    if not origin.is_float and origin.is_table:  # generate() made it, so name the layer that it misleads
        given = (each for each, node in survey.flow.numbers.items() if node == origin.node)
        key = next((each for each in given if each.role == "input" and survey.calls[each.call].is_leaf), key)
        call = survey.calls[key.call]
    places = [survey.places[row.continuation] for row in wrong]
    is_on_the_right = len(places[0].kept) > 0 and int(places[0].kept[-1]) < places[0].padded - 1
    return Slip(
        key,
        call.id,
        [
            replace(survey.pieces.call(each), call=each)
            for each in (call.id, key.call)
            if each in survey.calls
        ],
        origin.distance,
        Spot(survey.pieces.header.continuations[wrong[0].continuation].prompt + 1, wrong[0].token),
        origin.integers,
        len(wrong) < len(survey.places) and all(len(place.kept) < place.padded for place in places),
        is_on_the_right and not is_encoder_decoder(stepper.placed.model),
    )
