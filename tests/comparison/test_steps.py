"""Several steps: what carries over, on each kind of side, and how far the sides drift."""

import gc
import subprocess

import pytest
import torch
from nets import Lambda, around, chain, culprit, model_file, randn, says
from torch import nn

from parity_runner import compare
from parity_runner.comparison.report.training import gap_by_chance
from parity_runner.comparison.result import Drift
from parity_runner.config.validate import checked
from parity_runner.export import export_recorder
from parity_runner.worker.observe.observer import Observer
from parity_runner.worker.protocol.schema import Compile, Data, Job, Model, Optimizer


def summary(report):
    return report.runs.summary[0]


class Remembers(nn.Module):
    """Subtracts a running mean from a plain attribute. Below float64 it stores that times `slip`."""

    def __init__(self, slip=1.0):
        super().__init__()
        self.mean, self.calls, self.slip = 0, 0, slip

    def forward(self, x):
        output, self.calls = (x - self.mean) * (1 + self.calls / 8), self.calls + 1
        self.mean = (0.99 * self.mean + 0.3 * x.detach().mean(0)) * (
            1 if x.dtype == torch.float64 else self.slip
        )
        return output


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"dtype": "bfloat16", "steps": 30},
        {"reference": {"dtype": "float32"}, "execution": "eager", "mkldnn": False},
    ],
)
def test_state_in_attributes_carries_over_on_every_side(keys):
    assert compare(around(Remembers()), randn(6, 8), **{"steps": 4, **keys}).passed


@pytest.mark.parametrize(("dtype", "slip"), [("float32", 1.0001), ("bfloat16", 1.1)])
def test_wrong_state_shows_in_the_step_that_uses_it(dtype, slip):
    report = compare(around(Remembers(slip)), randn(6, 8), steps=3, dtype=dtype)
    assert (*culprit(report), report.culprit_step) == ("mismatch", "middle", "forward", 2)


class Cached(nn.Linear):
    """Keeps its transposed weight until that changes, or with `is_stale`, for ever below float64."""

    is_stale, version = False, None

    def forward(self, x):
        if self.version is None or (
            self.version != self.weight._version and not (self.is_stale and x.dtype != torch.float64)
        ):
            self.transposed, self.version = self.weight.detach().t().clone(), self.weight._version
        return x @ (self.transposed + (self.weight - self.weight.detach()).t())


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_cache_must_follow_the_weights(is_stale):
    model = around(Cached(16, 16, bias=False))
    model.middle.is_stale = is_stale
    report = compare(model, randn(6, 8), steps=3, optimizer="adam")
    assert (report.culprit_module, report.culprit_step) == (("middle", 2) if is_stale else (None, None))


def test_the_candidate_trains_as_a_plain_loop_does():
    model, x = chain(first=nn.Linear(8, 8), norm=nn.BatchNorm1d(8), last=nn.Linear(8, 2)), randn(16, 8)
    nn.init.normal_(model.norm.weight), nn.init.normal_(model.norm.bias)

    def loss(output):
        return (output - 1).square().mean()

    report = compare(model, x, loss=loss, optimizer="adamw", steps=6, clip_grad_norm=0.5, loss_scale=64)
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for _ in range(6):
        optimizer.zero_grad()
        losses.append(loss(model(x)))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    assert list(report.steps.candidate_loss) == [each.item() for each in losses]
    assert list(report.steps.reference_loss) == pytest.approx(list(report.steps.candidate_loss), rel=1e-5)
    assert set(report.tensors.step) == {6} and report.culprit_step is None


def test_free_runs_share_the_candidates_draws_and_each_step_has_its_own():
    report = compare(
        around(nn.Dropout(0.5)), randn(6, 8), optimizer={"name": "sgd", "args": {"lr": 1e-6}}, steps=3
    )
    assert report.steps.candidate_loss.diff().abs().min() > 1e-3
    assert report.steps[["weight_distance", "twin_distance"]].max().max() < 1e-6
    assert "stay together" in summary(report)


def by_counted_positions(x):
    return x[:, (x.new_ones(x.shape[1]).cumsum(0) - 1).long()].tanh()


def with_a_masked_row(x):
    return x.masked_fill((torch.arange(len(x)) == 0)[:, None], torch.finfo(x.dtype).min).softmax(1)


@pytest.mark.parametrize("middle", [torch.tanh, by_counted_positions, with_a_masked_row])
def test_twins_are_about_as_far_off_as_the_candidate(middle):
    steps = compare(around(Lambda(middle)), randn(512, 8), optimizer="adam", steps=2).steps
    assert (steps.weight_distance / steps.twin_distance).between(0.2, 5).all()


def test_curves_that_round_off_parts_are_explained():
    model = around(Lambda(lambda x: (30 * x).sin()), width=64)
    report = compare(
        model,
        randn(32, 8),
        loss=lambda y: (y - 1).square().mean(),
        optimizer={"name": "sgd", "args": {"lr": 0.3}},
        steps=16,
    )
    assert "Every one of 16 steps is right" in summary(report)
    assert "as those of twins that differ only by round-off do" in summary(report)
    ratios = report.steps.weight_distance / report.steps.twin_distance
    assert report.steps.weight_distance.iloc[0] < 1e-6 < 1e-2 < report.steps.weight_distance.iloc[-1]
    assert ratios.between(1 / 30, 30).all()


@pytest.mark.parametrize(("twins", "is_told"), [(1e-6, True), (1e-3, False), (None, False)])
def test_a_right_run_far_ahead_of_its_twins_is_told_how_that_can_be(twins, is_told):
    assert bool(gap_by_chance(Drift(weight_distance=5e-3, twin_distance=twins))) == is_told


def test_curves_that_a_fault_parts_are_not_put_down_to_round_off():
    model = around(Lambda(lambda x: x.tanh() * (1 if x.dtype == torch.float64 else 1.5)))
    report = compare(model, randn(6, 8), loss=lambda y: y.square().mean(), optimizer="adam", steps=3)
    assert says(report, "part at step 1") and says(report, "keep their curves together")
    assert not says(report, "by chance")
    assert says(report, "Other steps that do not pass: 2 (mismatch), 3 (mismatch)")


def test_a_run_that_diverges_is_not_said_to_stay_together():
    optimizer = {"name": "sgd", "args": {"lr": 1e30}}
    report = compare(
        nn.Linear(8, 2), randn(6, 8), loss=lambda y: y.square().mean(), optimizer=optimizer, steps=3
    )
    assert says(report, "no longer finite at step 2") and not says(report, "together")


class Dies(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.left = after

    def forward(self, x):
        self.left -= 1
        return x * (self.left >= 0)


@pytest.mark.parametrize(("after", "verdict"), [(1, "round_off"), (0, "inconclusive")])
def test_steps_with_nothing_to_see_fail_only_if_all_are_so(after, verdict):
    report = compare(chain(first=around(nn.Tanh()), last=Dies(after)), randn(6, 8), steps=3)
    assert report.verdict == verdict and ("too little could be seen in 2 of them" in summary(report)) == bool(
        after
    )


def test_a_fault_that_is_not_failed_on_does_not_hide_a_later_one():
    keys = {"dtype": "bfloat16", "optimizer": {"name": "adam", "args": {"lr": 1e-7}}, "steps": 2}
    model, x = around(Remembers(1.2)), randn(6, 8)
    assert compare(model, x, **keys).culprit_step == 1
    assert compare(model, x, tolerance={"fail_on": ["mismatch"]}, **keys).culprit_step == 2


@pytest.mark.parametrize(("names", "verdict"), [({"both": ["a", "b"]}, "round_off"), ({}, "error")])
def test_two_implementations_train_together_if_they_share_their_weights(names, verdict):
    class Apart(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(8, 3), nn.Linear(8, 5)

        def forward(self, x):
            return torch.cat([self.a(x), self.b(x)], 1).tanh()

    fused, reference = chain(both=nn.Linear(8, 8), act=nn.Tanh()), {"model": {"rename": names}}
    report = compare(
        fused,
        randn(6, 8),
        reference_model=Apart(),
        reference=reference,
        share_weights=True,
        optimizer="adam",
        steps=3,
    )
    assert report.verdict == verdict and (report.passed or "must train the same weights" in summary(report))


SCHEDULED = model_file(
    "nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))",
    before="""
class Momentum(torch.optim.SGD):
    def step(self):
        weight = self.param_groups[0]["params"][0]
        if weight.dtype == torch.float32 and self.param_groups[0]["lr"] < 0.03:
            weight.grad.data *= 1.001
        super().step()
def optimizer(model):
    momentum = Momentum(model.parameters(), lr=0.1, momentum=0.9)
    return momentum, torch.optim.lr_scheduler.StepLR(momentum, 1, 0.5)
""",
)
AT_THE_THIRD = ("mismatch", "0", "update", 3)


def test_a_schedule_runs_on_both_sides_and_a_saved_trace_has_every_step(run, tmp_path):
    trace = str(tmp_path / "trace")
    live = run(SCHEDULED, optimizer="file", steps=3, clip_grad_norm=1.0, save_trace=trace)
    loaded = run(SCHEDULED, load_trace=trace)
    assert (*culprit(live), live.culprit_step) == (*culprit(loaded), loaded.culprit_step) == AT_THE_THIRD
    assert live.steps.drop(columns="run_id").equals(loaded.steps.drop(columns="run_id"))
    assert live.steps.candidate_loss.nunique() == 3 and not list(live.folder.glob(".work*"))
    (tmp_path / "trace/steps/2/update/tensors.bin").write_bytes(b"")
    assert "steps/2/update/tensors.bin is shorter" in run(SCHEDULED, load_trace=trace).row.error


def test_a_trace_never_names_the_optimizers_code(run, tmp_path):
    trace, optimizer = str(tmp_path / "trace"), Optimizer(_target_="torch.optim.Adagrad")
    assert run("small_net", optimizer=optimizer, save_trace=trace).passed
    assert "cannot name code to run" in run("small_net", load_trace=trace).row.error
    assert run("small_net", optimizer=optimizer, load_trace=trace).passed


def test_an_old_release_trains_here_or_on_another_computer(run, old_python, tmp_path):
    report = run("small_net", python=old_python, optimizer="adamw", steps=3, clip_grad_norm=0.1)
    assert report.verdict == "round_off" and report.steps.twin_distance.notna().all()
    assert run("small_net", {"python": old_python}, optimizer="sgd", steps=2).verdict == "round_off"

    (tmp_path / "net.py").write_text(f"import torch\nfrom torch import nn\n{SCHEDULED}")
    job = Job(model=Model("file", path=str(tmp_path / "net.py")), optimizer=Optimizer("file"), steps=3)
    export_recorder(checked(job), tmp_path / "record.pyz")
    subprocess.run([old_python, tmp_path / "record.pyz", tmp_path / "trace"], check=True)
    loaded = run(SCHEDULED, load_trace=str(tmp_path / "trace"))
    assert (*culprit(loaded), loaded.culprit_step) == AT_THE_THIRD


def test_a_program_that_goes_stale_when_it_is_compiled_again(run):
    text = """
        import torch._dynamo
        @torch._dynamo.register_backend
        def keeps_scalars(graph, example):
            first = []
            def program(*inputs):
                first.extend([] if first else inputs)
                return graph(*(old if isinstance(new, int) else new for old, new in zip(first, inputs)))
            return program
        class Scale(nn.Module):
            def forward(self, x, factor):
                return x * factor
        def build():
            return Scale()
        def inputs(step):
            return torch.randn(4, 8), step + 1
    """
    report = run(text, execution="compile", compile=Compile("keeps_scalars"), steps=3, backward=False)
    assert (report.verdict, report.culprit_step) == ("mismatch", 3) and says(
        report, "In eager mode it passes"
    )


@pytest.mark.parametrize(
    ("ending", "verdict"),
    [("import os; os._exit(3)", "crash"), ("raise ValueError('no more data')", "error")],
)
def test_the_steps_before_a_late_failure_are_kept(run, ending, verdict):
    text = f"""
        def end():
            {ending}
        class Net(nn.Linear):
            def forward(self, x, step):
                if step == 3 and x.dtype == torch.float32:
                    end()
                return super().forward(x)
        def build():
            return Net(8, 2)
        def inputs(step):
            return torch.randn(4, 8), end() if step == 3 and {verdict == "error"} else step
    """
    report = run(text, steps=5, optimizer="sgd")
    assert list(report.steps.verdict) == ["round_off", "round_off", verdict]
    assert report.verdict == verdict and summary(report).startswith("Step 3 of 5.")


def test_each_step_takes_the_next_rows_of_a_file(run, tmp_path):
    torch.save(torch.arange(5.0)[:, None], tmp_path / "rows.pt")
    text = model_file("nn.Identity()", before="def loss(output):\n    return output.sum()")
    report = run(text, data=Data("tensors", str(tmp_path / "rows.pt")), batch_size=2, steps=3)
    assert list(report.steps.candidate_loss) == [0 + 1, 2 + 3, 4 + 0]


def test_no_step_leaves_its_passes_in_memory():
    def observers_alive():
        gc.collect()
        gc.collect()  # the last pass can take two; a leaked graph takes one for each of its nodes
        return sum(type(each) is Observer for each in gc.get_objects())

    before = observers_alive()
    net = around(Lambda(lambda x: x.view(-1).relu_().view(x.shape) + x))
    assert compare(net, randn(6, 8), optimizer="adam", steps=3).passed
    assert observers_alive() <= before
