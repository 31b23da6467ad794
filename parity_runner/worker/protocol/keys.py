"""How calls and tensors are named in traces and evidence.

Stored traces hold some meaning inside a key's name. Only this file takes such names apart.
"""

import re
import sys
from typing import NamedTuple, Optional, Tuple, cast

if sys.version_info >= (3, 8):
    from typing import Literal

    Phase = Literal["forward", "backward", "update"]
    # fmt: off
    Role = Literal[
        # Of a tensor at a call's boundary or inside it
        "input", "output", "buffer", "grad_input", "grad_output", "param_grad", "inner_gradient", "seed",
        "draw", "operand", "decision", "picks",
        # Of what a step starts from or leaves
        "state", "attribute", "parameter", "loss", "text", "batch",
        # Of a finding that is of no such tensor
        "call", "crash", "default_kernel", "derivative", "end_to_end", "formula", "gap", "masks", "nan",
        "overwrite", "budget",
        # Of an update
        "gradient", "clipped_grad", "before", "state_before", "update", "optimizer_state",
    ]
    # fmt: on
else:
    Phase = Role = str

ROOT = ""
LOSS = "<loss>"  # the loss is observed as a module of its own, beside the model
PART = "<model>"  # the model itself, where one step calls it several times, once for each rank's samples
STEP = "<step>"  # stands for the module in the keys of what the whole step leaves behind
ANY_NAME = "<any>"  # in a key's module or name: see `Key.filled_with`
GRADIENT_ROLES = ("grad_input", "grad_output", "param_grad")
INNER_GRADIENT: Role = "inner_gradient"  # a gradient that the model takes within its forward pass
OPERAND: Role = "operand"  # an argument of a random op, such as dropout's rate
PRODUCT = "product"
ROUNDS_TO_INTEGERS = "round"  # the op by which code that quantises shows
APPROXIMATES_TANH = "_cudnn_rnn"  # for a small hidden size, it takes the GPU's own instruction
SUMS_A_BAG = "_embedding_bag"  # no shape shows how many vectors it adds up
PACKS_SEQUENCES = "_nested_tensor_from_mask"  # the op with which TransformerEncoder drops padded positions


_FACTOR = "result"
_OF_ANOTHER_CALL = re.compile(r"(.*)\[(\d+)\]\.(\w+)\.(.*)")  # module[number].role.name
_ARRIVED_AGAIN = re.compile(r"(.*)@(\d+)")


class CallId(NamedTuple):
    """One call of a module: CallId("fc", 1) is the second call of `fc`."""

    module: str
    number: int


class Key(NamedTuple):
    """One tensor of a call: Key("fc", 0, "output", "0") is the first output of `fc`'s first call."""

    module: str
    number: int
    role: Role
    name: str

    @property
    def call(self) -> CallId:
        return CallId(self.module, self.number)

    @property
    def is_result(self) -> bool:
        """Whether it is what the step left behind, and not a tensor at a call's boundary."""
        return self.module == STEP

    @property
    def phase(self) -> Phase:
        return "backward" if self.role in GRADIENT_ROLES else "forward"

    @property
    def total_gradient(self) -> "Key":
        """The key of the sum of all shares of this tensor's gradient."""
        return self._replace(role="grad_output", name=f"{self.role}.{self.name}")

    def at_arrival(self, number: int) -> "Key":
        """Reentrant checkpoints run backward passes of their own, so a gradient can arrive again."""
        return self._replace(name=f"{self.name}@{number}") if number else self

    @property
    def arrival(self) -> Tuple["Key", int]:
        """The key and the number of which `at_arrival` made this one."""
        again = _ARRIVED_AGAIN.fullmatch(self.name)
        return (self._replace(name=again[1]), int(again[2])) if again else (self, 0)

    @property
    def differentiated(self) -> "Key":
        """The tensor that this is the gradient of, or a share of that. Any other key gives itself."""
        name = self.arrival[0].name
        if self.role == "grad_output":
            role, _, name = name.partition(".")
            return self._replace(role=cast(Role, role), name=name)
        if self.role == "grad_input":
            other = _OF_ANOTHER_CALL.fullmatch(name)
            own = self._replace(role="input", name=name)
            return Key(other[1], int(other[2]), cast(Role, other[3]), other[4]) if other else own
        return self._replace(role="parameter", name=name) if self.role == "param_grad" else self

    @property
    def inner_target(self) -> "Key":
        """For an inner gradient, the tensor that it is the gradient of."""
        role, _, name = self.name.rpartition("#")[0].partition(".")
        return self._replace(role=cast(Role, role), name=name)

    @property
    def is_total_of_parameter(self) -> bool:
        return self.role == "grad_output" and self.differentiated.role == "parameter"

    @property
    def is_share_of_own_input(self) -> bool:
        """Whether this is a call's gradient for its own input, and not for an inner call's output."""
        return self.role == "grad_input" and not _OF_ANOTHER_CALL.fullmatch(self.name)

    @property
    def overwritten_input(self) -> Optional[str]:
        """An input that a call changes in place counts among its outputs. This is its name as an input."""
        role, _, name = self.name.partition(".")
        return name if (self.role, role) == ("output", "input") and name else None

    @property
    def in_any_call(self) -> "Key":
        """The same for this tensor in each call of its module."""
        other = _OF_ANOTHER_CALL.fullmatch(self.name)
        return self._replace(number=0, name=f"{other[1]}[0].{other[3]}.{other[4]}" if other else self.name)

    def filled_with(self, weight: str) -> "Key":
        """This key for one weight, if it has ANY_NAME in the place of that."""
        return self._replace(module=weight) if self.module == ANY_NAME else self._replace(name=weight)

    def operand(self, argument: str) -> "Key":
        """The key of this draw's argument with that name."""
        return self._replace(role=OPERAND, name=f"{self.name}.{argument}")

    @property
    def decomposed(self) -> "Key":
        """The key of this decomposition's operand."""
        return self._replace(name=f"{self.name}.0")

    @property
    def product(self) -> "Key":
        """The key of the matrix that this decomposition's results stand for. It is never stored."""
        return self._replace(name=f"{self.name}.{PRODUCT}")

    def factor(self, index: int) -> "Key":
        """The key of one of this decomposition's results."""
        return self._replace(name=f"{self.name}.{_FACTOR}{index}")

    @property
    def factor_index(self) -> Optional[int]:
        """Which of a decomposition's results this is, if it is one."""
        _, found, index = self.argument.partition(_FACTOR)
        return int(index) if found and self.role == "decision" else None

    @property
    def argument(self) -> str:
        """For a draw's operand, the argument's name, such as `p`."""
        return self.name.partition(".")[2]

    @property
    def op_family(self) -> str:
        """For a draw, an operand, a decision or picks, the op's name, such as `bernoulli`."""
        return self.name.partition("#")[0]


def module_name(call: CallId) -> str:
    """The call's module as the tables name it. The loss counts as part of the root module."""
    return ROOT if call.module in (LOSS, PART) else call.module


def is_inside(module: str, ancestor: str) -> bool:
    """Whether `module` is a strict descendant of `ancestor`, by their names."""
    return module not in (ancestor, LOSS) and (ancestor == ROOT or module.startswith(ancestor + "."))


def is_within(module: str, ancestor: str) -> bool:
    """Whether `module` is `ancestor` itself, or a descendant of it."""
    return module == ancestor or is_inside(module, ancestor)


def module_of(name: str) -> str:
    """The module that holds a weight or a submodule: "block.fc" for "block.fc.weight"."""
    return name.rpartition(".")[0]
