"""From the candidate's steps of decoding to a trace like that of one plain pass for each prompt."""

from __future__ import annotations

import functools
import os
from typing import Collection

from ..protocol import thresholds, trace
from ..protocol.formats import FORMATS
from ..protocol.generation import DECODED, Spot, SpotOf, Stitch, Stitched
from ..protocol.keys import ROOT, Key
from ..step.step import Stepper
from .pieces import SCORES, Pieces
from .survey import Row, Survey


def stitch(stepper: Stepper, request: Stitch) -> Stitched:
    pieces = Pieces(os.path.join(request.trace, DECODED))
    if request.agreeing is None:
        close = max(
            thresholds.SAME_IN_PIECES["float32"], thresholds.SAME_TABLE * FORMATS[pieces.narrowest].unit
        )
        survey = Survey(pieces, functools.partial(_seems_the_same, close))
    else:
        survey = Survey(pieces, functools.partial(_is_known_to_agree, set(request.agreeing)))
    failure = survey.run(stepper, os.path.join(request.trace, trace.LAYERS), request.with_scores)
    if failure:
        return Stitched(failure)

    def spot_of(key: Key, row: Row) -> SpotOf:
        return SpotOf(key, Spot(pieces.header.continuations[row.continuation].prompt + 1, row.token))

    worst = max(survey.scores, key=lambda row: row.distance)
    of_scores = [spot_of(key, worst) for key in (SCORES, SCORES._replace(module=ROOT))]
    return Stitched(spots=[*(spot_of(row.key, row) for row in survey.rows if row.is_taken), *of_scores])


def _is_known_to_agree(agreeing: Collection[Key], row: Row) -> bool:
    return row.key in agreeing and (row.is_table or not row.is_float or _is_placed_rightly(row))


def _seems_the_same(close: float, row: Row) -> bool:
    """With no float64 to ask, a table or a decision that differs is taken to mean something else."""
    is_activation = row.is_float and row.node is not None and not row.is_table
    return row.distance <= close or (is_activation and _is_placed_rightly(row))


def _is_placed_rightly(row: Row) -> bool:
    """The tokens that an expert gets may fit by chance, in another order."""
    return row.is_by_prompt or row.distance <= thresholds.BEYOND_QUANTIZATION
