"""Every key of a job. Hydra checks configs against these classes; the Python API fills them directly."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Model:
    source: str = "torchvision"  # torchvision, builtin, file, timm, hf, target or op
    name: str | None = None
    path: str | None = None
    _target_: str | None = None  # dotted path of any constructor
    args: dict[str, Any] = field(default_factory=dict)  # for the constructor
    weights: str | None = None  # a torchvision weights name, or a state dict or safetensors file
    pretrained: bool = True  # timm and hf only
    input_shape: list[int] | None = None  # of one sample, where the model does not say
    sequence_length: int = 16
    # Reference only: from the candidate's name to this one's, or to a list of those that it has fused.
    rename: dict[str, Any] = field(default_factory=dict)


@dataclass
class Data:
    source: str = "random"  # random, images, mnist, tensors or text
    path: str | None = None


@dataclass
class Determinism:
    """The defaults are the `strict` preset. A switch set to null stays as torch ships it."""

    cudnn_enabled: bool | None = True
    cudnn_deterministic: bool | None = True
    cudnn_benchmark: bool | None = False
    deterministic_algorithms: bool | None = True
    cublas_workspace: str | None = ":4096:8"
    conv_tf32: bool | None = False
    matmul_tf32: bool | None = False
    reduced_precision_reduction: bool | None = False
    attention_backend: str | None = None  # math, flash, efficient or cudnn


@dataclass
class Compile:
    backend: str = "inductor"
    mode: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    dynamic: bool | None = None
    fullgraph: bool = False


@dataclass
class Optimizer:
    name: str | None = None  # none, sgd, adam, adamw, file or target. A reference's null is the candidate's.
    _target_: str | None = None  # dotted path of any optimizer's class
    args: dict[str, Any] = field(default_factory=dict)


@dataclass
class Setup:
    """How one side runs the model."""

    device: str = "cpu"
    dtype: str = "float32"
    autocast: str | None = None
    execution: str = "eager"  # one of `worker/protocol/executions.py`
    compile: Compile = field(default_factory=Compile)
    micro_batches: int = 1  # parts that the batch is run in
    legacy_executor: bool = False
    memory_format: str = "contiguous"
    mkldnn: bool = True
    threads: int | None = None
    python: str | None = None
    imports: list[str] = field(default_factory=list)
    env: dict[str, Any] = field(default_factory=dict)  # variables, set before torch is imported
    determinism: Determinism = field(default_factory=Determinism)


@dataclass
class Reference(Setup):
    dtype: str = "float64"
    model: Model | None = None
    optimizer: Optimizer = field(default_factory=Optimizer)


@dataclass
class Override:
    """Another policy for the modules that match a glob pattern. A null field is inherited."""

    module: str = "*"
    policy: str | None = None
    scale: float | None = None
    rtol: float | None = None
    atol: float | None = None


@dataclass
class Tolerance:
    policy: str = "calibrated"  # calibrated, bitwise, assert_close or absolute
    scale: float = 1.0  # calibrated: multiplies every allowance
    rtol: float | None = None  # assert_close: null takes torch's default for the dtype
    atol: float | None = None  # assert_close as above; absolute: the largest end-to-end difference
    overrides: list[Override] = field(default_factory=list)
    exempt: list[str] = field(default_factory=list)  # modules that are reported but never fail the run
    fail_on: list[str] = field(
        default_factory=lambda: ["crash", "mismatch", "precision_loss", "inconclusive"]
    )


@dataclass
class Job(Setup):
    """One comparison. The keys inherited from `Setup` describe the candidate."""

    model: Model = field(default_factory=Model)
    data: Data = field(default_factory=Data)
    batch_size: int | None = None  # null: 4, or whatever a model file's inputs() gives
    image_size: int | None = None
    input_scale: float = 1.0  # multiplies the float inputs
    input_layout: str = "as_given"  # or transposed, sliced, padded or offset; sliced@1 moves only input 1
    gradient_layout: str = "as_given"  # the same for the outputs' gradients, or expanded
    check_overwrites: bool = False  # call the model twice, and watch what it was handed and gave back
    check_nans: bool = False  # a NaN from finite inputs is a fault, even if float64 has it too
    seed: int = 0
    mode: str = "train"
    backward: bool = True
    repeats: int = 2
    end_to_end: bool = True  # false skips the reference's unanchored runs, unless the verdict needs them
    steps: int = 1
    optimizer: Optimizer = field(default_factory=lambda: Optimizer("none"))
    clip_grad_norm: float | None = None
    loss_scale: float | None = None
    reference: Reference = field(default_factory=Reference)
    share_weights: bool | None = None  # null: only those that both sides drew at random
    tolerance: Tolerance = field(default_factory=Tolerance)
    derivatives: str = "custom"  # custom, all or none
    derivatives_exempt: list[str] = field(default_factory=list)  # modules or autograd functions, by pattern
    keep: list[str] = field(default_factory=list)  # modules whose tensors are saved, from both sides
    timeout: float = 600.0  # seconds without progress, after which a worker counts as hung
    max_trace_gb: float = 200.0
    save_trace: str | None = None
    load_trace: str | None = None
    export_recorder: str | None = None  # write a program that records this job's trace elsewhere

    @property
    def has_optimizer(self) -> bool:
        return self.optimizer.name not in (None, "none")
