"""Loads models as the worker does, for the tests of each source."""

from parity_runner.worker.models import load_source
from parity_runner.worker.protocol.schema import Data, Job, Model


def load(data=("random", None), **keys):
    """`keys` are those of the model and of the job, mixed."""
    model = Model(**{key: keys.pop(key) for key in list(keys) if key in Model.__dataclass_fields__})
    model.path, model.weights = (value and str(value) for value in (model.path, model.weights))
    job = Job(model=model, data=Data(data[0], data[1] and str(data[1])), **keys)
    return load_source(model, job)


def step(source):
    """One forward and backward. Returns the names of the parameters that got no gradient."""
    batch = source.make_batch()
    loss = source.loss(source.model.train()(*batch.args, **batch.kwargs), batch.targets)
    assert loss.dim() == 0 and loss.isfinite()
    loss.backward()
    return [name for name, value in source.model.named_parameters() if value.grad is None]


def rebuilt(source):
    """The model that the recipe builds, with the source's weights, as in a reproducer."""
    scope = {}
    exec(source.recipe, scope)
    scope["model"].load_state_dict(source.model.state_dict())
    return scope["model"]
