"""How calls and tensors are named in traces and evidence. Imports no torch, so the judge shares it."""

from typing import NamedTuple

ROOT = ""
LOSS = "<loss>"  # the loss is observed as a module of its own, beside the model
STEP = "<step>"  # stands for the module in the keys of what the whole step leaves behind
GRADIENT_ROLES = ("grad_input", "grad_output", "param_grad")
PACKS_SEQUENCES = "_nested_tensor_from_mask"  # the op with which TransformerEncoder drops padded positions


class CallId(NamedTuple):
    module: str
    number: int


class Key(NamedTuple):
    module: str
    number: int
    role: str
    name: str

    @property
    def call(self) -> CallId:
        return CallId(self.module, self.number)


def is_inside(module: str, ancestor: str) -> bool:
    """Whether `module` is a strict descendant of `ancestor`, by their names."""
    return module not in (ancestor, LOSS) and (ancestor == ROOT or module.startswith(ancestor + "."))
