"""Hugging Face transformers, by hub name or local folder. No code from the model's repository is run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..protocol.error_hints import as_setup_error, require
from ..protocol.errors import SetupError
from ..protocol.formats import AS_BUILT
from ..protocol.schema import Model
from .hf_dtypes import NARROW, dtype_keyword, wide_if_loaded_in, wide_tensors
from .hf_inputs import hf_batch, label_kind
from .losses import logits_loss
from .source import JobAtStep, Source

RECIPE = """\
import transformers
config = transformers.AutoConfig.from_pretrained({name!r}, trust_remote_code=False, **{args!r})
config.use_cache = config.get_text_config().use_cache = False
model = transformers.{architecture}(config)"""


def load(model: Model, job: JobAtStep) -> Source:
    transformers = require("transformers", "model=hf")
    transformers.logging.disable_progress_bar()
    folder = Path(model.name or "").expanduser()
    name = str(folder.absolute()) if folder.is_dir() else model.name or ""
    args = model.args
    if "trust_remote_code" in args:
        raise SetupError("model=hf never runs a repository's code. Load such a model through model=file.")
    with as_setup_error(f"Cannot load the configuration of {model.name}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **args)
    is_classifier = "ForSequenceClassification" in str(config.architectures)
    if is_classifier and getattr(config, "pad_token_id", 0) is None:
        args = {**args, "pad_token_id": 0}  # a decoder's classifier refuses a batch without one
        config.pad_token_id = 0
    if job.generate.tokens is None:  # a cache is an opaque output, and one step has no use for it
        config.use_cache = config.get_text_config().use_cache = False

    pretrained = model.pretrained and not model.weights
    hint = " with its weights (model.pretrained=false takes random ones)" if pretrained else ""
    # Every side starts from the candidate's model, unless the reference is to keep the stored dtype.
    is_narrow = pretrained and job.dtype in NARROW and job.reference.dtype != AS_BUILT
    with as_setup_error(f"Cannot load {model.name}{hint}"):
        architecture = _architecture(transformers, config)
        dtype = dtype_keyword(job.dtype if is_narrow else "auto")
        net = (
            architecture.from_pretrained(name, config=config, **dtype) if pretrained else architecture(config)
        )
    as_loaded = {job.dtype: wide_tensors(net)} if is_narrow else {}

    def kept_wide(dtype: str) -> dict[str, str]:
        with as_setup_error(f"Cannot build {model.name} in {dtype}"):
            return as_loaded[dtype] if dtype in as_loaded else wide_if_loaded_in(dtype, architecture, config)

    return Source(
        model=net,
        make_batch=lambda: hf_batch(net, name, model, job),
        loss=logits_loss if label_kind(net) else None,
        recipe=RECIPE.format(name=name, args=args, architecture=architecture.__name__),
        kept_wide=kept_wide,
    )


def _architecture(transformers: Any, config: Any) -> Any:
    """The class that the checkpoint was saved from, or else the bare model of its type."""
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    bare = transformers.MODEL_MAPPING[type(config)]
    return bare[0] if isinstance(bare, tuple) else bare
