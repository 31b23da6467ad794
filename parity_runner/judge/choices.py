"""The finding for a tensor that depends on a choice which the sides could not share."""

from .evidence import Finding

# Any fault could hide behind such a difference, so the run is no pass.
UNSHARED_CHOICE = Finding(
    "inconclusive",
    "unshared_choice",
    "It depends on the signs or the order that a decomposition such as `svd` chooses freely, "
    "and the candidate's choice could not be seen.",
)
