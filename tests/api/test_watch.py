"""`watch`, inside loops as their users write them."""

import contextlib
import copy
import gc
import json
import subprocess
import sys
import textwrap
import weakref
from pathlib import Path

import loops
import pytest
import torch
from loops import (
    Activation,
    Net,
    batches,
    kernels_nan,
    loop_with,
    plain_loop,
    squares,
    summary,
    too_large,
    watched_reports,
)
from nets import Lambda, chain, culprit, says
from torch import nn

from parity_runner import load_report, watch
from parity_runner.api.watching.module_state import ModuleState

LOOPS = pytest.mark.parametrize("loop", [plain_loop, loops.hugging_face, loops.lightning])


def steps_of(reports):
    return [int(report.steps.step[0]) for report in reports]


def named(loop, module):
    return f"net.{module}" if loop is loops.lightning else module


@LOOPS
def test_a_healthy_loop_passes_with_its_updates(loop, tmp_path):
    reports = watched_reports(loop, Net, tmp_path, at_steps=[1, 5], non_finite=True)
    assert (steps_of(reports), [report.verdict for report in reports]) == ([1, 5], ["round_off"] * 2)
    assert set(reports[1].tensors.phase) == {"forward", "backward", "update"}
    assert says(reports[0], "autocast to bfloat16") == (loop is loops.hugging_face)
    assert not says(reports[0], "random values") and not says(reports[0], "only the copy")


@LOOPS
def test_a_planted_fault_is_found_at_its_step(loop, tmp_path):
    right, wrong = watched_reports(loop, lambda: Net(too_large, 3), tmp_path, at_steps=[2, 3])
    assert right.passed
    assert (*culprit(wrong), wrong.culprit_step) == ("mismatch", named(loop, "middle"), "forward", 3)


@LOOPS
def test_a_nan_at_step_7_is_caught_once(loop, tmp_path):
    (report,) = watched_reports(loop, lambda: Net(kernels_nan, 7), tmp_path, non_finite=True)
    assert (*culprit(report), report.culprit_step) == ("mismatch", named(loop, "middle"), "forward", 7)
    assert summary(report).startswith("Step 7.") and "float64 does not have it" in summary(report)


def test_a_language_model_in_the_trainer_with_accumulation(tmp_path):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = torch.randint(64, (16, 12))

    def loop(model, watching, folder):
        data = [{"input_ids": row, "labels": row} for row in tokens]
        steps = {"max_steps": 2, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        loops.hugging_face(model, watching, folder, data=data, **steps)

    def build():
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))

    (report,) = watched_reports(loop, build, tmp_path, at_steps=[2])
    assert report.verdict == "round_off" and says(report, "2 backward passes of this step")


class NanGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(
        lambda ctx, gradient: gradient * (1 if gradient.dtype == torch.float64 else torch.nan)
    )


@pytest.mark.parametrize(
    ("spoil", "verdict", "phase", "words"),
    [
        (lambda x: NanGradient.apply(x), "mismatch", "backward", "a kernel's fault"),
        (lambda x: (x.abs() + 100).exp(), "precision_loss", "forward", "the dtype cannot hold"),
        (lambda x: x.log(), "inconclusive", "forward", "the model's own mathematics"),
        (lambda x: x.relu().log(), "inconclusive", "forward", "the model's own mathematics"),
        (lambda x: (x * 0).sqrt(), "inconclusive", "backward", "the model's own mathematics"),
    ],
    ids=["kernel", "overflow", "nan", "infinity", "gradient"],
)
def test_it_says_whether_float64_has_the_nan(spoil, verdict, phase, words):
    (report,) = watched_reports(loop_with(squares), lambda: Net(spoil, 3), non_finite=True)
    assert (*culprit(report), report.culprit_step) == (verdict, "middle", phase, 3)
    assert words in summary(report)


def test_a_nan_that_only_rounded_values_lead_to_is_lost_precision():
    def build():
        return chain(
            first=nn.Linear(8, 8), tiny=Lambda(lambda x: (x.tanh() - 200).exp()), log=Lambda(torch.log)
        )

    (report,) = watched_reports(loop_with(squares, count=1), build, non_finite=True)
    assert culprit(report) == ("precision_loss", "log", "forward")


def test_the_infinities_of_a_mask_are_not_blamed_for_a_later_nan():
    def build():
        mask = Lambda(lambda x: x.masked_fill(torch.arange(8) > 5, -torch.inf))
        return chain(
            first=nn.Linear(8, 8),
            mask=mask,
            softmax=nn.Softmax(1),
            last=Activation(lambda x: (x - 1).log(), 2),
        )

    (report,) = watched_reports(loop_with(squares), build, non_finite=True)
    assert (report.culprit_module, report.culprit_step) == ("last", 2)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (
            lambda model, x, n: squares(
                model, x.index_fill(1, torch.tensor([0]), torch.nan) if n == 4 else x, n
            ),
            "The batch has",
        ),
        (
            lambda model, x, n: (model(x).square() - 100 * (n == 4)).sqrt().mean(),
            "starts in the loss",
        ),
        (
            lambda model, x, n: squares(model, x, n) + (model.last.bias * 0 + (n != 4)).sqrt().sum(),
            "`last.bias`",
        ),
    ],
    ids=["batch", "loss", "penalty"],
)
def test_a_nan_from_outside_the_model_is_not_blamed_on_a_layer(step, words):
    (report,) = watched_reports(loop_with(step), Net, non_finite=True)
    assert (report.verdict, report.culprit_step) == ("inconclusive", 4) and words in summary(report)


def test_in_a_chosen_step_a_nan_in_the_loss_is_traced_to_its_line():
    loop = loop_with(lambda model, x, number: (model(x).square() - 100).sqrt().mean(), count=1)
    (report,) = watched_reports(loop, Net, at_steps=[1], non_finite=True)
    assert report.culprit_module.startswith("test_watch.py:") and "float64 has it too" in summary(report)


def test_a_nan_is_traced_to_the_first_of_two_calls():
    def step(model, x, number):
        return model.last(model.middle(model.first(x) * 2) * 2).square().mean()

    (report,) = watched_reports(loop_with(step, count=3), lambda: Net(kernels_nan, 2), non_finite=True)
    assert (*culprit(report), report.culprit_step) == ("mismatch", "middle", "forward", 2)


class LateAdam(torch.optim.Adam):
    """In its third step, it leaves `spoil` of the last weight's change."""

    count, spoil = 0, staticmethod(lambda change: change * 1.001)

    def step(self, closure=None):
        weight = self.param_groups[0]["params"][-2]
        before, self.count = weight.detach().clone(), self.count + 1
        super().step(closure)
        if self.count == 3 and weight.dtype == torch.float32:
            weight.data.copy_(before + self.spoil(weight.data - before))


class NanAdam(LateAdam):
    spoil = staticmethod(lambda change: change * torch.nan)


@pytest.mark.parametrize(
    ("kind", "when"), [(LateAdam, {"at_steps": [2, 3]}), (NanAdam, {"non_finite": True})]
)
def test_a_wrong_update_is_found(kind, when):
    *earlier, report = watched_reports(loop_with(squares, kind), Net, **when)
    assert all(each.passed for each in earlier)
    assert (*culprit(report), report.culprit_step) == ("mismatch", "last", "update", 3)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_skipped_steps_are_counted_and_raise_no_alarm(fused):
    def loop(model, watching, folder):
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-4)
        with watching(model, optimizer):
            for batch in batches():
                with torch.autocast("cpu", torch.float16):
                    loss = model(**batch)["loss"]
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()

    skipped, taken, spoilt = watched_reports(
        loop, lambda: Net(kernels_nan, 7), at_steps=[1, 5], non_finite=True
    )
    assert skipped.passed and says(skipped, "skips this step") and "update" not in set(skipped.tensors.phase)
    assert taken.passed and "update" in set(taken.tensors.phase)
    assert (spoilt.culprit_module, spoilt.culprit_step) == ("middle", 7)


def test_a_fault_in_any_accumulated_batch_fails_its_step():
    def loop(model, watching, folder):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with watching(model):
            for number, batch in enumerate(batches(6), 1):
                model(**batch)["loss"].backward()
                if number % 3 == 0:
                    optimizer.step()
                    optimizer.zero_grad()

    reports = watched_reports(loop, lambda: Net(too_large, 5), at_steps=[1, 2])
    assert [report.verdict for report in reports] == ["round_off", "mismatch"]


def test_a_loop_that_updates_by_hand_has_steps_too():
    def loop(model, watching, folder):
        with watching(model):
            for batch in batches(4):
                loss = model(**batch)["loss"]
                model.zero_grad()
                loss.backward()
                for parameter in model.parameters():
                    parameter.data -= 0.1 * parameter.grad

    reports = watched_reports(loop, lambda: Net(too_large, 3), at_steps=[2, 3])
    assert [report.verdict for report in reports] == ["round_off", "mismatch"]


def with_hidden_loss(model, x, number):
    hidden = []
    with model.first.register_forward_hook(lambda module, given, output: hidden.append(output)):
        return squares(model, x, number) + hidden[0].square().mean()


def with_both_outputs(model, x, number):
    output = model(x, torch.arange(16) % 4)
    return output["loss"] + output["logits"].square().mean()


@pytest.mark.parametrize(
    "step",
    [
        lambda model, x, n: squares(model, x, n) + sum(p.square().sum() for p in model.parameters()),
        lambda model, x, n: (model(x) - model(x.flip(0))).square().mean(),
        lambda model, x, n: model.last(model.first(x).relu()).square().mean(),
        lambda model, x, n: model(x).mul_(2).square().mean(),
        with_hidden_loss,
        with_both_outputs,
    ],
    ids=["penalty", "siamese", "parts", "in_place", "hidden", "both_outputs"],
)
def test_a_loss_may_use_the_model_in_any_way(step):
    (report,) = watched_reports(loop_with(step, count=2), Net, at_steps=[2])
    assert report.verdict == "round_off"


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_fault_that_only_the_loop_itself_has_is_found(phase):
    strikes = set()  # like a glitch, it does not come again: a check puts no set back

    def once(x):
        is_struck = bool(strikes) and strikes.pop()
        if is_struck and phase == "backward":
            x.register_hook(lambda gradient: gradient * 1.01)
        return x.tanh() * (1.01 if is_struck and phase == "forward" else 1)

    def step(model, x, number):
        strikes.add(True)
        return squares(model, x, number)

    (report,) = watched_reports(loop_with(step, count=1), lambda: Net(once))
    assert (report.verdict, report.culprit_phase) == ("mismatch", phase) and "the loop itself" in summary(
        report
    )


@pytest.mark.parametrize("is_wrapper_watched", [False, True])
def test_a_compiled_model_is_watched_without_changing_its_program(is_wrapper_watched):
    graphs = []

    def backend(graph, example):
        graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return lambda *inputs: [output * 1.01 for output in graph(*inputs)]

    def loop(model, watching, folder):
        torch.compiler.reset()
        compiled, optimizer = torch.compile(model, backend=backend), torch.optim.SGD(model.parameters())
        with watching(compiled if is_wrapper_watched else model):
            squares(compiled, batches(1)[0]["x"], 1).backward()
            optimizer.step()

    class Small(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 4)

        def forward(self, x):
            return self.layer(x).tanh()

    (report,) = watched_reports(loop, Small)
    assert report.verdict == "mismatch" and graphs[0] == graphs[1]


def test_a_closure_that_is_called_again_leaves_the_update_unchecked():
    def loop(model, watching, folder):
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

        def closure():
            optimizer.zero_grad()
            loss = model(**batches(1)[0])["loss"]
            loss.backward()
            return loss

        with watching(model, optimizer):
            optimizer.step(closure)

    (report,) = watched_reports(loop, Net)
    assert report.verdict == "inconclusive" and "closure more than once" in summary(report)


def test_it_leaves_nothing_behind_and_keeps_no_call_that_was_dropped():
    model, before = Net(), (nn.Module.__call__, torch.autograd.backward, torch.amp.GradScaler.step)
    with contextlib.suppress(KeyError), watch(model, non_finite=True):
        model(batches(1)[0]["x"])
        gc.collect()
        assert not [each for each in gc.get_objects() if type(each) is ModuleState and each.module is model]
        copy.deepcopy(model)
        raise KeyError
    assert (nn.Module.__call__, torch.autograd.backward, torch.amp.GradScaler.step) == before
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_steps_that_never_came_are_warned_of():
    with pytest.warns(UserWarning, match="saw 8 steps, and did not check step 500"):
        watched_reports(plain_loop, Net, at_steps=[500])
    with pytest.warns(UserWarning, match="checked nothing"), watch(Net()):
        pass


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"model": torch.tanh}, "needs a torch.nn.Module"),
        ({"model": nn.SyncBatchNorm(2)}, "SyncBatchNorm"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "holds some of the model's"),
        ({"at_steps": [0]}, "counted from 1"),
        ({"at_steps": "1"}, "counted from 1"),
        ({"at_step": [1]}, "no argument at_step"),
        ({"output_dir": __file__}, "Cannot make output_dir"),
        ({"tolerance": "calibrate"}, "Did you mean calibrated"),
    ],
)
def test_a_bad_argument_is_refused_before_the_loop(arguments, words):
    with pytest.raises(ValueError, match=words):
        watch(**{"model": Net(), **arguments})


def run_script(folder, text, *arguments):
    path = folder / "train.py"
    first = f"import sys, torch\nsys.path.append({str(Path(__file__).parent)!r})\ntorch.manual_seed(0)\n"
    path.write_text(first + textwrap.dedent(text))
    return subprocess.Popen([sys.executable, path, *arguments], cwd=folder, stdout=-1, text=True)


@pytest.mark.slow
def test_reproducers_work_without_the_loop_that_defined_the_classes(tmp_path):
    script = """
        import os, torch, loops, parity_runner

        def is_wrong(tensor):
            return tensor.dtype == torch.float32 and not os.environ.get("FIXED")

        class Squash(torch.nn.Module):
            def forward(self, x):
                return x.tanh() * (1.001 if is_wrong(x) else 1)

        class Descent(torch.optim.Optimizer):
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    weight.data -= weight.grad * (0.101 if is_wrong(weight) else 0.1)

        model = loops.Net()
        model.middle, optimizer = Squash(), Descent(model.parameters(), {})
        with parity_runner.watch(model, optimizer, at_steps=[2], output_dir="parity"):
            for batch in loops.batches(2):
                optimizer.zero_grad()
                model(**batch)["loss"].backward()
                optimizer.step()
    """
    assert run_script(tmp_path, script).wait() == 0
    (tmp_path / "train.py").unlink()
    folder = (tmp_path / "parity" / "step_2").rename(tmp_path / "elsewhere")
    culprits = load_report(folder).culprits
    assert list(culprits.phase) == ["forward", "update"]
    for name in culprits.reproducer:
        runs = [
            subprocess.Popen([sys.executable, folder / name], env={"FIXED": fixed}) for fixed in ("", "yes")
        ]
        assert [each.wait() for each in runs] == [1, 0]


@pytest.mark.slow
def test_each_rank_checks_for_itself(tmp_path):
    script = """
        import json, os, torch, loops, parity_runner

        rank, ends = int(sys.argv[1]), []
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)

        def watching(model, optimizer):
            return parity_runner.watch(model, optimizer, at_steps=[2], non_finite=True, output_dir="parity")

        nan_on_rank_1 = (loops.kernels_nan, 7) * rank
        for context, fault in ((loops.unwatched, ()), (watching, ()), (watching, nan_on_rank_1)):
            torch.manual_seed(rank)
            model = torch.nn.parallel.DistributedDataParallel(loops.Net(*fault))
            loops.plain_loop(model, context)
            ends.append(loops.bits_of(model))
        print(json.dumps(ends[0] == ends[1]))
    """
    ranks = [run_script(tmp_path, script, str(rank)) for rank in (0, 1)]
    assert [json.loads(each.communicate(timeout=300)[0]) for each in ranks] == [True, True]
    reports = {
        (rank, step): load_report(tmp_path / f"parity/rank_{rank}/step_{step}")
        for rank in (0, 1)
        for step in (2, 7)
    }
    assert reports[0, 2].passed and reports[1, 2].passed
    assert culprit(reports[1, 7]) == ("mismatch", "module.middle", "forward")
    assert reports[0, 7].verdict == "inconclusive" and "another rank" in summary(reports[0, 7])
