"""A script that shows a wrong update of one weight, with nothing of ours installed."""

from pathlib import Path

from .reproduce import script_head
from .worker.protocol.messages import UpdateScript
from .worker.protocol.records import Description, OptimizerClass

_UPDATE = """weight = torch.nn.Parameter({script.values})
weight.grad = {script.gradient}
optimizer = object.__new__({kind})
torch.optim.Optimizer.__init__(optimizer, [weight], {script.settings})
optimizer.state[weight].update({script.state})
optimizer.step()

actual = {result}.detach().cpu().double().reshape(-1)
expected, allowed = (torch.from_numpy(saved[name]).reshape(-1) for name in ("expected", "allowed"))
error = (actual - expected).abs()
wrong = (~(error <= allowed) & (expected.abs() < float("inf"))).nonzero().reshape(-1)
for index in wrong[:3].tolist():
    values = index, float(expected[index]), float(actual[index]), float(allowed[index])
    print("element %d: expected %r, actual %r (allowed to differ by %.3g)" % values)
print("%d of %d elements are beyond round-off" % (len(wrong), len(expected)))
sys.exit(1 if len(wrong) else 0)
"""


def write_update_reproducer(
    data: Path, script: UpdateScript, kind: OptimizerClass, side: Description, source: str
) -> Path:
    """Write the script beside its tensors. A live model's recipe must set `optimizer_class`."""
    recipe = side.recipe
    is_torchs = kind.module.startswith("torch.")
    text = script_head(f"{kind.name}'s update of {script.weight}", data, side)
    if recipe and (source == "file" or (source == "live" and not is_torchs)):
        text += recipe.strip() + "\n\n"
    if kind.module.startswith("model_file_"):
        expression = f"getattr(model_file, {kind.name!r})"
    elif source == "live" and recipe and not is_torchs:
        expression = "optimizer_class"
    else:
        expression = f"getattr(importlib.import_module({kind.module!r}), {kind.name!r})"
    result = f"optimizer.state[weight][{script.slot!r}]" if script.slot else "weight"
    path = data.with_suffix(".py")
    path.write_text(text + _UPDATE.format(script=script, kind=expression, result=result), encoding="utf-8")
    return path
