"""Language models from the Hub: generation with and without slips, the ranking of layers, and the cost.

python benchmarks/language.py [models] [ranking] [length]
"""

import contextlib
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import language_models
import torch

from parity_runner import Report
from parity_runner.config.validate import checked
from parity_runner.job import run_job
from parity_runner.worker.protocol.schema import Data, Generate, Job, Model, Reference, Tolerance

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ("distilbert/distilgpt2", "google/flan-t5-small", SMOL)
PROMPTS = [
    "Translate to German: The weather is nice today, and so we walk to the old bridge near the station.",
    "Write a short poem about the sea and the people who live beside it.",
    "Explain why the sky is blue.",
]
TOKENS, KEPT_WIDE = 32, 5
TO_THE_END = {"min_new_tokens": TOKENS}  # or a prompt might end before its slip


def model_of(name: str, **args: Any) -> Model:
    return Model("file", path=language_models.__file__, args={"name": name, **args})


def run(prompts: Path, model: Model, **keys: Any) -> Report:
    return Report(run_job(checked(Job(model=model, data=Data("text", str(prompts)), **keys)), None), None)


@torch.no_grad()
def plain_kl(name: str, dtype: str) -> tuple[float, float]:
    """The mean and the largest KL divergence of decoding from float64, with nothing of parity_runner's."""
    model, tokenizer = language_models.build(name), language_models.tokenizer()
    is_decoder = not model.config.is_encoder_decoder
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(
        PROMPTS, padding=True, padding_side="left" if is_decoder else "right", return_tensors="pt"
    )
    output = model.to(getattr(torch, dtype)).generate(
        **batch,
        **TO_THE_END,
        max_new_tokens=TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    model, logits, found = model.double(), torch.stack(output.logits, 1), []
    for row, sequence in enumerate(output.sequences):
        prompt, new = batch.input_ids[row][batch.attention_mask[row] == 1], sequence[-logits.size(1) :]
        if is_decoder:
            true = model(torch.cat([prompt, new[:-1]])[None]).logits[0, -len(new) :]
        else:
            true = model(prompt[None], decoder_input_ids=sequence[None, : len(new)]).logits[0]
        true, own = true.double().log_softmax(1), logits[row, : len(new)].double().log_softmax(1)
        found.append((true.exp() * (true - own)).sum(1))
    return float(torch.cat(found).mean()), float(torch.cat(found).max())


def models(prompts: Path) -> None:
    for name, dtype in itertools.product(NAMES, ("float32", "bfloat16")):
        for slip in (None, *language_models.SLIPS):
            report = run(
                prompts, model_of(name, slip=slip), dtype=dtype, generate=Generate(TOKENS, TO_THE_END)
            )
            row = report.runs.iloc[0]
            if slip:
                found = f"at `{row.culprit_module}`, prompt {row.culprit_prompt}, token {row.culprit_token}"
            else:
                figures = (row.mean_kl, row.max_kl, *plain_kl(name, dtype))
                found = "KL {:.3g}, largest {:.3g}; by a plain script {:.3g} and {:.3g}".format(*figures)
            print(f"{name:36} {dtype:9} {slip or '':9} {row.verdict} {found}", flush=True)


def ranking(prompts: Path) -> None:
    def with_wide(wide: list[str]) -> Report:
        keys = {"mode": "eval", "backward": False, "tolerance": Tolerance("budget")}
        return run(
            prompts, model_of(SMOL, int8=True, wide=wide), reference=Reference(model=model_of(SMOL)), **keys
        )

    report = with_wide([])
    before, first = report.runs.mean_kl[0], report.effects[:KEPT_WIDE]
    predicted, measured = first.kl_if_kept_wide.iloc[-1], with_wide(list(first.module)).runs.mean_kl[0]
    print(f"int8 weights: mean KL {before:.3g}. With {', '.join(first.module)} kept wide,")
    print(f"the gain is predicted as {before - predicted:.3g}, and measured as {before - measured:.3g}.")


def bytes_in(folder: str) -> int:
    with contextlib.suppress(OSError):  # the job deletes files meanwhile
        return sum(path.stat().st_size for path in Path(folder).rglob("*"))
    return 0


def length(prompts: Path) -> None:
    for name, tokens in itertools.product((NAMES[0], SMOL), (TOKENS, 8 * TOKENS)):
        words = f"model=hf model.name={name} data=text generate.tokens={tokens}"
        words += f" generate.args.min_new_tokens={tokens}"
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "parity_runner", *words.split()]
            started, peak = time.monotonic(), 0
            job = subprocess.Popen(
                [*command, f"data.path={prompts}", f"hydra.run.dir={folder}"],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            while job.poll() is None:
                peak = max(peak, bytes_in(folder))
                time.sleep(0.5)
        figures = f"{time.monotonic() - started:6.1f} s {peak / 1e9:5.2f} GB, exit {job.returncode}"
        print(f"{name:36} {tokens:3} tokens {figures}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (models, ranking, length)}
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "prompts.txt")
        file.write_text("\n".join(PROMPTS))
        for wanted in sys.argv[1:] or parts:
            parts[wanted](file)
