"""Wall time and peak memory of whole processes, side by side in one run. Needs Linux.

    python benchmarks/speed.py [floor] [text] [scaling] [large] [startup] [cell[=FILE]] [head] [calls]
                               [decoder[=FILE]]

`floor` also measures capture by TorchLens, if it is installed. A FILE is a model file in place of ours.
Memory is anonymous memory summed over a command's processes, with shared pages counted once and mapped files
not at all.
"""

import contextlib
import importlib.util
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy
import psutil

import parity_runner

ROUNDS = 3
_RESNET50 = """
import torch, torchvision
model, x, labels = torchvision.models.resnet50(), torch.randn(8, 3, 224, 224), torch.arange(8)
"""
FLOOR = f"""{_RESNET50}
for dtype in (torch.float32, torch.float64):
    model.to(dtype).zero_grad()
    torch.nn.functional.cross_entropy(model(x.to(dtype)), labels).backward()
"""
TORCHLENS = f"""{_RESNET50}
import torchlens
trace = torchlens.trace(model, x, capture=torchlens.options.CaptureOptions(save_grads=True))
trace.log_backward(torch.nn.functional.cross_entropy(trace[trace.output_layers[0]].out, labels))
"""
GPT = "distilbert/distilgpt2"
TEXT_FLOOR = f"""
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("{GPT}", use_cache=False)
batch = transformers.AutoTokenizer.from_pretrained("{GPT}")(list(open(sys.argv[1])), return_tensors="pt")
for dtype in (torch.float32, torch.float64):
    model.to(dtype).zero_grad()
    logits = model(**batch).logits[:, :-1]
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.input_ids[:, 1:].flatten()).backward()
"""
PROMPT = (
    "On day {} the committee met to discuss the overdue repairs to the old bridge, and after hours of "
    "argument about the budget, the traffic and the history of the town, it asked an engineer for an opinion."
)
MODELS = f"model.path={Path(__file__).with_name('speed_models.py')}"


def anonymous_bytes(process: psutil.Process) -> int:
    total = 0
    for member in (process, *process.children(recursive=True)):
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{member.pid}/smaps_rollup").read_text().splitlines()
            total += sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss_Anon:"))
    return total


def measure(label: str, *words: str) -> tuple[float, float]:
    started, peak = time.monotonic(), 0
    process = psutil.Popen([sys.executable, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, anonymous_bytes(process))
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(0.5)
    seconds = time.monotonic() - started
    print(f"{label:34} {seconds:7.1f} s {peak / 1e9:6.2f} GB   exit {process.returncode}", flush=True)
    return seconds, peak


def ours(label: str, *keys: str) -> tuple[float, float]:
    # Under outputs/, so that the trace is on a real disk.
    with tempfile.TemporaryDirectory(dir="outputs") as folder:
        found = measure(
            label, "-m", "parity_runner", *keys, f"hydra.run.dir={folder}", f"hydra.sweep.dir={folder}"
        )
        if Path(folder, "runs.parquet").exists():
            report = parity_runner.load_report(folder)
            print(f"        {report.verdict} {report.culprit_module or ''}".rstrip())
        return found


def floor() -> None:
    commands = {
        "floor": lambda label: measure(label, "-c", FLOOR),
        "resnet50, batch 8": lambda label: ours(label, "model=resnet50", "batch_size=8"),
        "with end_to_end=false": lambda label: ours(
            label, "model=resnet50", "batch_size=8", "end_to_end=false"
        ),
    }
    if importlib.util.find_spec("torchlens"):
        commands["TorchLens, float32 capture"] = lambda label: measure(label, "-c", TORCHLENS)
    side_by_side(commands)


def text() -> None:
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder, "prompts.txt")
        prompts.write_text("\n".join(PROMPT.format(day) for day in range(8)) + "\n")
        keys = "model=hf", f"model.name={GPT}", "data=text", f"data.path={prompts}", "batch_size=8"
        side_by_side(
            {
                "floor": lambda label: measure(label, "-c", TEXT_FLOOR, str(prompts)),
                "distilgpt2, 8 prompts": lambda label: ours(label, *keys),
            }
        )


def side_by_side(commands: dict[str, Callable[[str], tuple[float, float]]]) -> None:
    """In turns, and by medians, since a shared machine's speed wanders. The first command is the floor."""
    rounds = [[command(label) for label, command in commands.items()] for _ in range(ROUNDS)]
    medians = numpy.median(rounds, axis=0)
    for label, (seconds, peak), (time_ratio, memory_ratio) in zip(
        commands, medians, medians / medians[0], strict=True
    ):
        print(f"    {label}: {seconds:.1f} s ({time_ratio:.2f}x), {peak / 1e9:.2f} GB ({memory_ratio:.2f}x)")


def scaling() -> None:
    small, large = (
        ours(f"resnet50, batch {size}", "model=resnet50", f"batch_size={size}")[0] for size in (2, 20)
    )
    print(f"    ten times the batch: {large / small:.1f} times the time")
    keys = (MODELS, "model.args.name=stack")
    small, large = (ours(f"{3 * n} layers", *keys, f"model.args.blocks={n}")[0] for n in (40, 400))
    print(f"    ten times the layers: {large / small:.1f} times the time")


def large() -> None:
    ours("resnet50, batch 32", "model=resnet50", "batch_size=32")


def startup() -> None:
    for model in ("mnist_cnn", "mnist_bn"):  # the second has suspects, and so experiments
        few, many = (
            ours(f"{model}, {count} jobs", "-m", f"model={model}", f"seed=range({count})")[0]
            for count in (2, 22)
        )
        print(f"    each further job: {(many - few) / 20:.2f} s")
    measure("--help", "-m", "parity_runner", "--help")
    ours("a misspelt key", "bacth_size=2")


def with_and_without_fault(name: str, size: float, file: str | None, dtype: str, *places: str) -> None:
    keys = [MODELS, f"model.args.name={name}", f"dtype={dtype}"]
    keys += [f"model.args.file={Path(file).absolute()}"] if file else []
    healthy, _ = ours(f"{name}, {dtype}, healthy", *keys, "model.args.fault=0")
    for place in places:
        fault = f"model.args.fault={size}", f"model.args.place={place}"
        faulty, _ = ours(f"{name}, {dtype}, {place} {size:.1%} off", *keys, *fault)
        print(f"    the fault: {faulty / healthy:.2f} times the time")


def cell(file: str | None = None) -> None:
    with_and_without_fault("cell", 0.001, file, "float32", "output")


def head() -> None:
    with_and_without_fault("head", 0.05, None, "float32", "gradient")


def decoder(file: str | None = None) -> None:
    """Without bfloat16 instructions, each bfloat16 job takes about 25 minutes."""
    with_and_without_fault("decoder", 0.05, file, "bfloat16", "output", "gradient")
    with_and_without_fault("decoder", 0.05, file, "float32", "output")


def calls() -> None:
    import torch

    model, x = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(2))), torch.randn(4, 512)
    started, sizes = time.monotonic(), []
    for _ in range(200):
        parity_runner.assert_parity(model, x)
        sizes.append(anonymous_bytes(psutil.Process()))
    growth, each = (max(sizes[10:]) - sizes[9]) / 1e6, (time.monotonic() - started) / len(sizes)
    print(
        f"200 calls of compare(), on 2 MB of weights: {each:.2f} s each, {growth:.0f} MB more after the tenth"
    )


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (floor, text, scaling, large, startup, cell, head, calls, decoder)
    }
    for word in sys.argv[1:] or parts:
        name, *file = word.split("=", 1)
        parts[name](*file)
