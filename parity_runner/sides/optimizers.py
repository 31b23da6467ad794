"""Which optimizer each side trains with."""

from dataclasses import replace

from ..wording import some_names
from ..worker.protocol.errors import SetupError
from ..worker.protocol.messages import OPTIMIZER_FORMS, BuildOptimizer
from ..worker.protocol.records import Description, Partners
from ..worker.protocol.schema import Job


def candidate_optimizer(job: Job) -> BuildOptimizer:
    return BuildOptimizer(job.optimizer, is_plain=False)


def reference_optimizer(job: Job) -> BuildOptimizer:
    """The candidate's, but for the keys that are set. It is plain unless those ask for another form."""
    own = job.reference.optimizer
    chosen = own if own.name else replace(job.optimizer, args={**job.optimizer.args, **own.args})
    return BuildOptimizer(chosen, is_plain=not set(own.args).intersection(OPTIMIZER_FORMS))


def refuse_unshared_training(candidate: Description, reference: Description, partners: Partners) -> None:
    """After one update of a weight that only one side trains, the sides would be different functions."""
    ours, theirs = set(candidate.trained), {partners.names[own] for own in reference.trained}
    if partners.derived:
        raise SetupError(
            f"With an optimizer, both models must start from the same weights, and they differ in "
            f"{some_names(partners.derived)}. Leave the optimizer out to see how, or set share_weights=true."
        )
    if unshared := sorted((ours | theirs) - (ours & theirs & set(partners.compared))):
        raise SetupError(
            f"With an optimizer, both models must train the same weights, and they do not share "
            f"{some_names(unshared)}. reference.model.rename maps names that differ."
        )
