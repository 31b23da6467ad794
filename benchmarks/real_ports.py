"""Ports that others wrote, each healthy and with a fault planted: ONNX, transformers, llama.cpp and MLX.

    python benchmarks/real_ports.py onnx resnet-float32-stride     # a port's runs, and one run
    python benchmarks/real_ports.py llama.cpp --llama PREFIX     # the folder with include/ and lib/
    python benchmarks/real_ports.py mlx --mlx-python PYTHON      # an interpreter with mlx-lm
    python benchmarks/real_ports.py table

The dumps are made by the code in docs/guides/port-recipes.md. Each finished run is a line in
outputs/real_ports/runs.jsonl, so a stopped benchmark goes on where it was. It needs the `benchmarks` extra,
and for llama.cpp g++. It downloads the models from Hugging Face.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from huggingface_hub import hf_hub_download
from resumable import Case, finished, run_once

from parity_runner import load_report

HERE = Path(__file__).resolve().parent
RECIPES = HERE.parent / "docs" / "guides" / "port-recipes.md"
MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (
    "The night train stopped outside a village for two hours, and nobody could say why.\n"
    "Keep the seedlings indoors until April, and water them rarely.\n"
)


class Run(NamedTuple):
    port: str
    precision: str
    fault: str | None = None

    @property
    def name(self) -> str:
        return "-".join(filter(None, self))


RUNS = [
    *(Run("onnx", "float32", fault) for fault in (None, "scale", "epsilon")),
    *(Run("resnet", "float32", fault) for fault in (None, "epsilon", "stride", "backward")),
    *(Run("llama.cpp", "F32", fault) for fault in (None, "rope_base", "epsilon", "rope_order")),
    *(Run("llama.cpp", "F16", fault) for fault in (None, "rope_base")),
    *(Run("mlx", "float32", fault) for fault in (None, "rope_base", "epsilon")),
    *(Run("mlx", "bfloat16", fault) for fault in (None, "rope_base")),
]

# In the ONNX file: a constant's node, and its wrong value. The right ones are the root of 32, and 1e-12.
_ONNX_FAULTS = {
    "scale": ("/encoder/layer.3/attention/self/Constant_12", 5.66),
    "epsilon": ("/encoder/layer.3/output/LayerNorm/Constant_1", 1e-3),
}
_MLX_FAULTS = {None: {}, "rope_base": {"rope_theta": 1e4}, "epsilon": {"rms_norm_eps": 1e-6}}


def recipe(name: str) -> str:
    """The block of the page whose first line is a comment with this file name."""
    pattern = rf"^```\w+\n((?:#|//) {re.escape(name)}\n.*?)^```"
    return re.findall(pattern, RECIPES.read_text(), re.MULTILINE | re.DOTALL)[0]


def call(*command: Any, folder: Path, given: bytes = b"") -> None:
    done = subprocess.run(list(map(str, command)), cwd=folder, input=given, capture_output=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")


def on_prompts(name: str, folder: Path) -> list[str]:
    (folder / "prompts.txt").write_text(PROMPTS)
    return ["reference.model=hf", f"reference.model.name={name}", "data=text", "data.path=prompts.txt"]


def with_saved_batch(folder: Path, args: argparse.Namespace) -> list[str]:
    keys, batch = on_prompts(SMOLLM, folder), args.folder / "batch.npz"
    if not batch.exists():
        call(sys.executable, "-m", "parity_runner", *keys, f"save_batch={batch}", folder=folder)
    shutil.copy(batch, folder)
    return keys


def onnx_keys(run: Run, folder: Path, args: argparse.Namespace) -> list[str]:
    import onnx

    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    if run.fault:
        name, value = _ONNX_FAULTS[run.fault]
        constant = next(node for node in model.graph.node if node.name == name).attribute[0].t
        constant.CopyFrom(onnx.helper.make_tensor(constant.name, constant.data_type, [], [value]))
    onnx.save(model, folder / "model.onnx")
    return ["model=onnx", "model.path=model.onnx", *on_prompts(MINILM, folder)]


def resnet_keys(run: Run, folder: Path, args: argparse.Namespace) -> list[str]:
    from real_ports_resnet import ORIGINAL

    port = [f"model.path={HERE / 'real_ports_resnet.py'}", f"model.args.fault={run.fault or 'null'}"]
    original = ["reference.model=timm", f"reference.model.name={ORIGINAL}"]
    return [*port, *original, "mode=eval", "batch_size=2", "image_size=64"]


def llama_keys(run: Run, folder: Path, args: argparse.Namespace) -> list[str]:
    """With F16 weights it runs as llama.cpp does by default: a float16 cache, and flash attention."""
    from real_ports_gguf import write_gguf

    keys, is_wide = with_saved_batch(folder, args), run.precision == "F32"
    write_gguf(SMOLLM, folder / "model.gguf", run.precision, run.fault)
    lines = recipe("dump.cpp").splitlines(keepends=True)
    (folder / "dump.cpp").write_text("".join(line for line in lines if is_wide or "type_k" not in line))
    paths = [f"-I{args.llama}/include", f"-L{args.llama}/lib", f"-Wl,-rpath,{args.llama}/lib"]
    call("g++", "dump.cpp", "-o", "dump", *paths, "-lllama", "-lggml", "-lggml-base", folder=folder)
    (folder / "arrays").mkdir()
    with zipfile.ZipFile(folder / "batch.npz") as batch:
        call("./dump", "model.gguf", "arrays", folder=folder, given=batch.read("input_ids.npy"))
    (folder / "model.gguf").unlink()
    return ["model=arrays", "model.path=arrays", f"dtype={'float32' if is_wide else 'float16'}", *keys]


def mlx_keys(run: Run, folder: Path, args: argparse.Namespace) -> list[str]:
    keys, checkpoint = with_saved_batch(folder, args), folder / "checkpoint"
    checkpoint.mkdir()
    for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (checkpoint / name).symlink_to(hf_hub_download(SMOLLM, name))
    config = json.loads(Path(hf_hub_download(SMOLLM, "config.json")).read_text())
    (checkpoint / "config.json").write_text(json.dumps(config | _MLX_FAULTS[run.fault]))
    (folder / "dump_mlx.py").write_text(recipe("dump_mlx.py"))
    call(args.mlx_python, "dump_mlx.py", checkpoint, run.precision, folder=folder)
    return ["model=arrays", "model.path=dump.safetensors", *keys]


# Each puts the port's files in the folder, and gives the keys that check it.
PORTS = {"onnx": onnx_keys, "resnet": resnet_keys, "llama.cpp": llama_keys, "mlx": mlx_keys}


def check(run: Run, args: argparse.Namespace) -> Case:
    """The seconds are those of the command, without making the port's files."""
    folder = args.folder / run.name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    keys = PORTS[run.port](run, folder, args)
    command, began = [sys.executable, "-m", "parity_runner", *keys, "hydra.run.dir=report"], time.monotonic()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    seconds = time.monotonic() - began
    (folder / "printed.txt").write_text(f"python {' '.join(command[1:])}\n{done.stdout}{done.stderr}")
    if not (folder / "report" / "pairs.parquet").exists():
        return {"verdict": "error", "culprit": "", "pairs": "", "seconds": seconds}
    report, pairs = load_report(folder / "report"), pd.read_parquet(folder / "report" / "pairs.parquet")
    culprit = f"`{report.culprit_module or '(root)'}`, {report.culprit_phase}" if report.culprit_phase else ""
    return {"verdict": report.verdict, "culprit": culprit, "pairs": count(pairs), "seconds": seconds}


def count(pairs: pd.DataFrame) -> str:
    """The reference's tensors that have a partner."""
    ours = pairs[pairs.kind.isin(["tensor", "output"]) & pairs.reference.notna()]
    return f"{ours[ours.candidate.notna()].reference.nunique()} of {ours.reference.nunique()}"


def print_table(results: list[Case]) -> None:
    print("| Port | Precision | Fault | Verdict | Culprit | Pairs | Seconds |")
    print("|---" * 7 + "|")
    by_run = {Run(**result["case"]): result for result in results}
    for run in filter(by_run.__contains__, RUNS):
        row = "| {} | {} | {} | `{verdict}` | {culprit} | {pairs} | {seconds:.0f} |"
        print(row.format(run.port, run.precision, run.fault or "", **by_run[run]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*", help=f"{', '.join(PORTS)}, runs, or `table` for no runs")
    parser.add_argument("--llama", type=lambda text: Path(text).resolve(), default=sys.prefix)
    parser.add_argument("--mlx-python", type=lambda text: Path(text).absolute(), default=sys.executable)
    parser.add_argument("--folder", type=lambda text: Path(text).resolve(), default="outputs/real_ports")
    args = parser.parse_args()
    if unknown := set(args.only).difference({"table"}, PORTS, (run.name for run in RUNS)):
        parser.error(f"there is no port or run called {', '.join(sorted(unknown))}")
    cases = [run._asdict() for each in args.only or PORTS for run in RUNS if each in (run.port, run.name)]
    path = args.folder / "runs.jsonl"
    run_once(path, cases, lambda case: check(Run(**case), args))
    print_table(finished(path))


if __name__ == "__main__":
    main()
