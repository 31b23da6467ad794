"""A language model's log-probs on the two sides, and which layers part them."""

from dataclasses import dataclass
from typing import List, Optional


@dataclass
class Continuation:
    """The tokens that the candidate generated after one prompt, up to its end-of-text token."""

    prompt: int  # its row in the batch
    start: List[int]  # an encoder-decoder's first tokens, which were given and not generated
    tokens: List[int]


@dataclass
class TokenRow:
    """A row of tokens.parquet: the scores at one position."""

    prompt: int  # counted from 1, as `position` is
    position: int
    token: int  # that the candidate generated there, or else its top one
    log_prob: float
    reference_log_prob: float
    kl: float  # of the candidate's distribution from the reference's, in nats
    log_prob_gap: float
    top_agrees: bool
    round_off_kl: Optional[float] = None
    round_off_log_prob_gap: Optional[float] = None
    round_off_top_agrees: Optional[bool] = None


@dataclass
class LayerShare:
    """The part of the KL divergence that comes of one module's own error. All parts add up to 1."""

    module: str
    share: float
