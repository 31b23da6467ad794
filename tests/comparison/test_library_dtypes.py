"""In 16 bits, `model=hf` is the model that transformers loads, and a built-in loss computes in float32."""

import runpy

import pytest
import torch
from torch import nn

from parity_runner import Report
from parity_runner.api.local_worker import LocalWorker
from parity_runner.config.validate import checked
from parity_runner.job import run_job
from parity_runner.worker.base.recording import Recording
from parity_runner.worker.models import Batch, Source, load_source
from parity_runner.worker.models.losses import classification_loss
from parity_runner.worker.protocol import trace
from parity_runner.worker.protocol.journal import Journal
from parity_runner.worker.protocol.messages import Load, Open, Prepare, RunScript
from parity_runner.worker.protocol.schema import Job, Model, Reference
from parity_runner.worker.requests import answer
from parity_runner.worker.session import Session
from parity_runner.worker.step.workload import state_of

transformers = pytest.importorskip("transformers")

DECODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SETTINGS = {
    "LlamaForCausalLM": DECODER,
    "Ernie4_5_MoeForCausalLM": {
        **DECODER,
        "num_key_value_heads": 2,
        "moe_layer_start_index": 0,
        "moe_intermediate_size": 8,
        "moe_num_experts": 4,
        "moe_k": 2,
    },
    "T5ForConditionalGeneration": {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2},
}
WIDE_LAYER = "encoder.block.0.layer.1.DenseReluDense.wo"


def saved(folder, architecture):
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**SETTINGS[architecture], vocab_size=30))
    for parameter in model.parameters():  # a constant would be given other values
        parameter.data += torch.randn_like(parameter) / 50
    model.save_pretrained(folder)
    return kind


def loaded_sides(job, folder):
    """The candidate's and the reference's sessions, once they have loaded the workload."""
    sides = [Session(Journal()), Session(Journal())]
    built = answer(sides[0], Open(job, job.setup, job.model))
    answer(sides[1], Open(job, job.reference.setup, job.model))
    answer(sides[1], Prepare.between(str(folder), built, job.reference, can_watch_ops=True))
    for side in sides:
        answer(side, Load(str(folder)))
    return sides


def report_on(job, make_source, folder=None):
    """Runs the job in this process."""
    return Report(run_job(job, folder, live=lambda model: LocalWorker(make_source())), folder)


@pytest.mark.parametrize("origin", ["pretrained", "weights", "random"])
@pytest.mark.parametrize(
    ("architecture", "dtype", "wide"),
    [
        ("LlamaForCausalLM", "bfloat16", {"inv_freq"}),
        ("Ernie4_5_MoeForCausalLM", "bfloat16", {"inv_freq", "weight"}),
        ("T5ForConditionalGeneration", "float16", {"weight"}),
        ("T5ForConditionalGeneration", "bfloat16", set()),
    ],
)
def test_both_sides_hold_what_the_library_loads(tmp_path, architecture, dtype, wide, origin):
    folder = str(tmp_path / "model")
    expected = state_of(saved(folder, architecture).from_pretrained(folder, dtype=getattr(torch, dtype)))
    found = {name.rpartition(".")[2] for name, t in expected.items() if t.dtype == torch.float32}
    assert found >= wide and bool(found) == bool(wide)

    model = Model(
        "hf", folder, pretrained=origin != "random", weights=folder if origin == "weights" else None
    )
    sides = loaded_sides(checked(Job(model=model, dtype=dtype)), tmp_path / "trace")
    candidate, reference = (state_of(side.placed.model) for side in sides)
    assert {n: t.dtype for n, t in candidate.items()} == {n: t.dtype for n, t in expected.items()}
    torch.testing.assert_close(reference, candidate, rtol=0, atol=0, check_dtype=False)
    compared = [name for name in expected if origin != "random" or "inv_freq" in name]
    assert all(torch.equal(candidate[name], expected[name]) for name in compared)
    assert not sides[0].placed.notes and not sides[1].placed.unrounded_buffers


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_narrow_reference_is_the_librarys_model_too(tmp_path, dtype):
    built = saved(tmp_path, "LlamaForCausalLM").from_pretrained(tmp_path).model.rotary_emb.inv_freq
    job = Job(model=Model("hf", str(tmp_path)), dtype=dtype, reference=Reference(dtype="bfloat16"))
    for side in loaded_sides(checked(job), tmp_path / "trace"):
        torch.testing.assert_close(side.placed.model.model.rotary_emb.inv_freq, built, rtol=0, atol=0)


@pytest.mark.parametrize("factor", [1, 1 + 1e-4])
def test_a_wide_layer_is_held_to_float32(tmp_path, factor):
    saved(tmp_path, "T5ForConditionalGeneration")
    job = checked(Job(model=Model("hf", str(tmp_path)), dtype="float16", mode="eval", batch_size=2))

    def make_source():
        source = load_source(job.model, job)
        source.model.get_submodule(WIDE_LAYER).register_forward_hook(
            lambda module, args, output: output if output.dtype == torch.float64 else output * factor
        )
        return source

    report = report_on(job, make_source)
    expected = ("round_off", None) if factor == 1 else ("mismatch", WIDE_LAYER)
    assert (report.verdict, report.culprit_module) == expected, report


def test_a_reproducer_keeps_the_same_tensors_wide(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    expected = saved(folder, "LlamaForCausalLM").from_pretrained(folder, dtype=torch.bfloat16)
    rotary = type(expected.model.rotary_emb)
    healthy = rotary.forward

    def swapped(self, x, position_ids):
        cos, sin = healthy(self, x, position_ids)
        return (cos, sin) if x.dtype == torch.float64 else (sin, cos)

    def run_here(script, may_hang):  # a new process would not have the fault
        return answer(Session(Journal()), RunScript(str(script), False))

    monkeypatch.setattr(rotary, "forward", swapped)
    monkeypatch.setattr("parity_runner.sides.sides.script_runner", lambda *arguments: run_here)
    job = checked(Job(model=Model("hf", str(folder)), dtype="bfloat16", batch_size=2))
    report = report_on(job, lambda: load_source(job.model, job), tmp_path / "report")
    assert report.culprit_module == "model.rotary_emb", report
    (script,) = (tmp_path / "report").rglob("*.py")
    with pytest.raises(SystemExit, match="1"):
        runpy.run_path(str(script))

    monkeypatch.undo()
    scope = {"__file__": str(script)}
    with pytest.raises(SystemExit, match="0"):
        exec(script.read_text(), scope)
    torch.testing.assert_close(scope["module"].inv_freq, expected.model.rotary_emb.inv_freq, rtol=0, atol=0)
    assert scope["model"].lm_head.weight.dtype == torch.bfloat16


def classifier(loss):
    """Its logits lie far apart, as a trained model's do."""
    torch.manual_seed(0)
    model, batch = nn.Linear(16, 500), Batch((torch.randn(8, 16) * 20,), targets=torch.arange(8))
    return Source(model, lambda step: batch, loss)


@pytest.mark.parametrize(
    ("loss", "dtype"),
    [(classification_loss, "float32"), (None, "float32"), (nn.functional.cross_entropy, "bfloat16")],
)
def test_only_our_own_losses_are_widened(loss, dtype):
    report = report_on(
        checked(Job(model=Model("builtin", "mnist_mlp"), dtype="bfloat16")), lambda: classifier(loss)
    )
    rows = report.tensors[(report.tensors.role == "loss") & (report.tensors.phase == "forward")]
    assert set(rows.dtype) == {dtype}
    assert report.verdict == "round_off" or dtype == "bfloat16", report


def test_a_workload_that_does_not_ask_for_it_keeps_its_narrow_loss(tmp_path):
    job = checked(Job(model=Model("builtin", "mnist_mlp"), dtype="bfloat16"))
    candidate, _ = loaded_sides(job, tmp_path)
    assert candidate.stepper().run_step(None).loss.dtype == torch.float32

    for index in (tmp_path / trace.WORKLOAD).glob("*.json*"):  # as traces were stored before the key existed
        index.write_text(index.read_text().replace('"loss_in_float32"', '"unknown"'))
    candidate.placed.begin_step(Recording(str(tmp_path / trace.WORKLOAD)))
    assert candidate.stepper().run_step(None).loss.dtype == torch.bfloat16
