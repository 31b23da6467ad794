"""Every key of a job. Hydra checks configs against these classes; the Python API fills them directly."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Dict, List, Optional


@dataclass
class Model:
    source: str = "torchvision"  # torchvision, builtin, file, timm, hf, target or op; arrays, onnx or jax
    name: Optional[str] = None
    path: Optional[str] = None
    _target_: Optional[str] = None  # dotted path of any constructor
    args: Dict[str, Any] = field(default_factory=dict)  # for the constructor
    weights: Optional[str] = None  # a torchvision weights name, or a state dict or safetensors file
    pretrained: bool = True  # timm and hf only
    input_shape: Optional[List[int]] = None  # of one sample, where the model does not say
    sequence_length: int = 16
    # Reference only: from the candidate's name to this one's, or to a list of those that it has fused.
    rename: Dict[str, Any] = field(default_factory=dict)


@dataclass
class Data:
    source: str = "random"  # random, images, mnist, tensors or text
    path: Optional[str] = None


@dataclass
class Determinism:
    """The defaults are the `strict` preset. A switch set to null stays as torch ships it."""

    cudnn_enabled: Optional[bool] = True
    cudnn_deterministic: Optional[bool] = True
    cudnn_benchmark: Optional[bool] = False
    deterministic_algorithms: Optional[bool] = True
    cublas_workspace: Optional[str] = ":4096:8"
    conv_tf32: Optional[bool] = False
    matmul_tf32: Optional[bool] = False
    reduced_precision_reduction: Optional[bool] = False
    attention_backend: Optional[str] = None  # math, flash, efficient or cudnn


@dataclass
class Compile:
    backend: str = "inductor"
    mode: Optional[str] = None
    options: Dict[str, Any] = field(default_factory=dict)
    dynamic: Optional[bool] = None
    fullgraph: bool = False


@dataclass
class Optimizer:
    name: Optional[str] = (
        None  # none, sgd, adam, adamw, file or target. A reference's null is the candidate's.
    )
    _target_: Optional[str] = None  # dotted path of any optimizer's class
    args: Dict[str, Any] = field(default_factory=dict)


@dataclass
class Setup:
    """How one side runs the model."""

    device: str = "cpu"
    dtype: str = "float32"
    autocast: Optional[str] = None
    execution: str = "eager"  # one of `executions.py`
    compile: Compile = field(default_factory=Compile)
    micro_batches: int = 1  # parts that the batch is run in
    ranks: int = 1  # processes that the model is spread over
    parallel: Optional[str] = None  # ddp, fsdp, tp or file. null: file if there is a parallelize(), or ddp.
    legacy_executor: bool = False
    memory_format: str = "contiguous"
    mkldnn: bool = True
    threads: Optional[int] = None
    python: Optional[str] = None
    imports: List[str] = field(default_factory=list)
    env: Dict[str, Any] = field(default_factory=dict)  # variables, set before torch is imported
    determinism: Determinism = field(default_factory=Determinism)

    @property
    def setup(self) -> "Setup":
        """The set-up keys alone, of a job or of its reference."""
        return Setup(**{each.name: getattr(self, each.name) for each in fields(Setup)})

    @property
    def with_usual_kernels(self) -> "Setup":
        return replace(self.setup, determinism=replace(self.determinism, deterministic_algorithms=False))


@dataclass
class Reference(Setup):
    dtype: str = "float64"
    model: Optional[Model] = None
    optimizer: Optimizer = field(default_factory=Optimizer)


@dataclass
class Override:
    """Another policy for the modules that match a glob pattern. A null field is inherited."""

    module: str = "*"
    policy: Optional[str] = None
    scale: Optional[float] = None
    rtol: Optional[float] = None
    atol: Optional[float] = None


@dataclass
class Tolerance:
    policy: str = "calibrated"  # calibrated, bitwise, assert_close, absolute or budget
    scale: float = 1.0  # calibrated: multiplies every allowance
    rtol: Optional[float] = None  # assert_close: null takes torch's default for the dtype
    atol: Optional[float] = None  # assert_close as above; absolute: the largest end-to-end difference
    max_kl: float = 1e-3  # budget: the mean KL divergence for each token, in nats
    overrides: List[Override] = field(default_factory=list)
    exempt: List[str] = field(default_factory=list)  # modules that are reported but never fail the run
    fail_on: List[str] = field(
        default_factory=lambda: ["crash", "mismatch", "precision_loss", "inconclusive"]
    )

    @property
    def is_budget(self) -> bool:
        return self.policy == "budget"

    @property
    def layer_policy(self) -> str:
        """Under a budget each layer is judged as usual first, which shows what kind of error it has."""
        return "calibrated" if self.is_budget else self.policy


@dataclass
class Generate:
    tokens: Optional[int] = None  # how many to decode after each prompt
    args: Dict[str, Any] = field(default_factory=dict)  # for the model's own generate()


@dataclass
class Job(Setup):
    """One comparison. The keys inherited from `Setup` describe the candidate."""

    model: Model = field(default_factory=Model)
    data: Data = field(default_factory=Data)
    batch_size: Optional[int] = None  # null: 4, or whatever a model file's inputs() gives
    image_size: Optional[int] = None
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
    clip_grad_norm: Optional[float] = None
    loss_scale: Optional[float] = None
    generate: Generate = field(default_factory=Generate)
    reference: Reference = field(default_factory=Reference)
    share_weights: Optional[bool] = None  # null: only those that both sides drew at random
    tolerance: Tolerance = field(default_factory=Tolerance)
    derivatives: str = "custom"  # custom, all or none
    derivatives_exempt: List[str] = field(default_factory=list)  # modules or autograd functions, by pattern
    keep: List[str] = field(default_factory=list)  # modules whose tensors are saved, from both sides
    timeout: float = 600.0  # seconds without progress, after which a worker counts as hung
    max_trace_gb: float = 200.0
    save_trace: Optional[str] = None
    load_trace: Optional[str] = None
    export_recorder: Optional[str] = None  # write a program that records this job's trace elsewhere
    save_batch: Optional[str] = None  # write the batch to an .npz file, for an engine to run on

    @property
    def has_optimizer(self) -> bool:
        return self.optimizer.name not in (None, "none")

    @property
    def trains_freely(self) -> bool:
        """Whether copies of the reference also train on their own, to measure drift."""
        return self.has_optimizer and self.steps > 1 and self.end_to_end
