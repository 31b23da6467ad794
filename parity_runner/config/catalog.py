"""The names of the models on offer, found without paying for an import of torch."""

import functools
import importlib.util
import re
from pathlib import Path

# A wheel carries conf/ inside the package; a checkout has it beside the package.
_PACKAGE = Path(__file__).parent.parent
PRESETS = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

BUILTIN_MODELS = ("mnist_mlp", "mnist_cnn", "mnist_bn", "small_net", "layers")

_REGISTERED = re.compile(r"^@register_model\(\)$.*?^def (\w+)\(", re.MULTILINE | re.DOTALL)
_FAMILIES = ("*.py", "detection/*.py", "segmentation/*.py", "video/*.py")


@functools.cache
def torchvision_models() -> tuple[str, ...]:
    """The image and video classifiers, detectors and segmenters that torchvision's source registers."""
    spec = importlib.util.find_spec("torchvision")
    if spec is None or spec.origin is None:
        return ()
    folder = Path(spec.origin).parent / "models"
    files = [file for family in _FAMILIES for file in folder.glob(family)]
    return tuple(sorted({name for file in files for name in _REGISTERED.findall(file.read_text("utf-8"))}))
