"""What an engine is given, and where it puts its values."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import Any, Callable, Iterator, Mapping

import numpy as np
import torch

from ..base import nest
from ..base.frames import describe_error
from ..base.recording import Recording, Writer
from ..base.tensors import dtype_name
from ..models.tensor_files import existing_path, to_tensor
from ..pairing.padding import Padding
from ..protocol.errors import SetupError
from ..protocol.formats import FORMATS
from ..protocol.keys import STEP, Key
from ..protocol.ports import PortRun, RunPort, value_key
from ..protocol.records import Failure
from ..setup.environment import versions
from ..step.batches import stored_arguments
from ..step.workload import state_key


def is_numeric(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "biufcV" and array.dtype.names is None


class Port:
    def __init__(
        self, request: RunPort, workload: Recording, writer: Writer, begin: Callable[[], None]
    ) -> None:
        """`begin` starts the clock of the `timeout` key."""
        self.job, self.writer, self.reply = request.job, writer, PortRun(versions())
        self.path = existing_path(self.job.model.path, "model.path")
        self.argument_names, self._as_it_is = request.argument_names, request.as_it_is
        self._workload, self._begin = workload, begin
        self._sizes: Counter[str] = Counter()  # of the weights, by dtype

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The reference's arguments, with a numpy array for each tensor."""

        def as_numbers(name: str, tensor: torch.Tensor) -> np.ndarray:
            return (tensor.float() if dtype_name(tensor) == "bfloat16" else tensor).numpy()

        return nest.mapped(stored_arguments(self._workload), as_numbers)

    @property
    def padding(self) -> Padding:
        return Padding(self.argument_names, *stored_arguments(self._workload))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the port's own program. If that raises, it is a crash."""
        self._begin()
        try:
            yield
        except SetupError:
            raise
        except Exception as error:
            self.reply.failure = Failure("raised", describe_error(error), "running the port")

    def add_value(self, name: str, array: np.ndarray) -> None:
        self.writer.add(value_key(name), to_tensor(array))

    def add_weight(self, name: str, array: np.ndarray) -> None:
        tensor = to_tensor(array)
        if dtype_name(tensor) in FORMATS:
            self.writer.add(state_key(name), tensor)
            self._sizes[dtype_name(tensor)] += tensor.numel()
            self.reply.dtype = self._sizes.most_common(1)[0][0]

    def add_outputs(self, observed: Mapping[str, np.ndarray], as_it_is: Mapping[str, np.ndarray]) -> None:
        """The outputs of the run that shows every value, and those of the untouched program."""
        for name, array in observed.items():
            self.writer.add(Key(STEP, 0, "output", name), to_tensor(array))
        if any(observed[name].tobytes() != array.tobytes() for name, array in as_it_is.items()):
            with Writer(self._as_it_is) as writer:
                for name, array in as_it_is.items():
                    writer.add(Key(STEP, 0, "output", name), to_tensor(array))
