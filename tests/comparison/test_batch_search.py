"""Where `micro_batches` finds the batch, and that no wrong guess hides a dependence on it."""

import json

import pytest
import torch
from nets import Lambda, around, chain, culprit, model_file, randn, says
from torch import nn
from torch.nn import functional

from parity_runner import compare
from parity_runner.worker.protocol import trace


class Net(nn.Module):
    """`function(self, *inputs)` over the given layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in {"fc": nn.Linear(8, 8), **layers}.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def halved(model, *inputs, **keys):
    return compare(model, inputs, **{"micro_batches": 2, **keys})


def centred(dim):
    return Lambda(lambda x: x - x.mean(dim, keepdim=True))


def recurrence(net, x):
    states = [torch.zeros_like(x[0])]
    for each in x:
        states.append(net.cell(each, states[-1]))
    return torch.stack(states[1:])


def weight(*shape):
    return nn.Parameter(randn(*shape, seed=5))


X, SQUARE, TIME_MAJOR = randn(4, 8), randn(4, 4, 8), randn(6, 4, 8)
LABELS = torch.tensor([0, 1, 2, 1])

# Each takes a layer to put where the samples are rows: one that keeps them apart, or one that mixes them.
KINDS = {
    "state in dimension 1": lambda mix: (
        Net(lambda n, x, state: n.rnn(n.mix(x), state), rnn=nn.LSTM(8, 8, 4, batch_first=True), mix=mix),
        SQUARE,
        (randn(4, 4, 8, seed=1), randn(4, 4, 8, seed=2)),
    ),
    "time-major": lambda mix: (
        Net(lambda n, x, h: n.mix(n.rnn(x, h)[0][-1]), rnn=nn.GRU(8, 8), mix=mix),
        SQUARE,
        randn(1, 4, 8),
    ),
    "time-major and flattened": lambda mix: (
        Net(
            lambda n, x: (
                n.mix(n.rnn(x.view(-1, 8).view_as(x))[0].transpose(0, 1)).transpose(0, 1).flatten(0, 1)
            ),
            rnn=nn.GRU(8, 8),
            mix=mix,
        ),
        TIME_MAJOR,
    ),
    "time-major attention to a memory": lambda mix: (
        Net(
            lambda n, x, memory: n.mix(n.attend(x, memory, memory)[0].transpose(0, 1)).transpose(0, 1),
            attend=nn.MultiheadAttention(8, 2),
            mix=mix,
        ),
        TIME_MAJOR,
        randn(5, 4, 8, seed=1),
    ),
    "a loop over time": lambda mix: (
        Net(
            lambda n, x: n.mix(recurrence(n, x).transpose(0, 1)).transpose(0, 1),
            cell=nn.GRUCell(8, 8),
            mix=mix,
        ),
        TIME_MAJOR,
    ),
    "a mask of the batch's length": lambda mix: (
        Net(lambda n, x, mask: n.mix((x @ x.mT + mask).softmax(-1) @ n.fc(x)).cumsum(1), mix=mix),
        SQUARE,
        randn(4, 4, seed=1),
    ),
    "a table of the batch's length": lambda mix: (
        Net(lambda n, x, table: (n.mix(n.fc(x)) @ table.T).softmax(-1) @ table, mix=mix),
        X,
        randn(4, 8, seed=1),
    ),
    "a table of the batch's length first": lambda mix: (
        Net(lambda n, table, x: (n.mix(n.fc(x)) @ table.T).softmax(-1) @ table, mix=mix),
        randn(4, 8, seed=1),
        X,
    ),
    "a table first": lambda mix: (Net(lambda n, table, x: n.mix(n.fc(x)) @ table.T, mix=mix), randn(6, 8), X),
    "a table last": lambda mix: (Net(lambda n, x, table: n.mix(n.fc(x)) @ table.T, mix=mix), X, randn(6, 8)),
    "two towers": lambda mix: (Net(lambda n, a, b: (n.fc(a), n.mix(b)), mix=mix), X, randn(4, 8, seed=1)),
    "a list of dicts": lambda mix: (
        Net(
            lambda n, items, names: [
                {"y": y, "name": name}
                for y, name in zip(
                    n.mix(torch.stack([n.fc(i["x"]).sum(0) for i in items])), names, strict=True
                )
            ],
            mix=mix,
        ),
        [{"x": randn(length, 8, seed=length)} for length in (4, 2, 5, 3)],
        list("abcd"),
    ),
    "flat labels and counts": lambda mix: (
        Net(
            lambda n, x, y: (
                functional.cross_entropy(n.mix(n.fc(x).flatten(0, 1)), y, reduction="sum"),
                (y > 0).sum(),
                len(x),
            ),
            mix=mix,
        ),
        randn(4, 3, 8),
        LABELS.repeat(3),
    ),
    "a shared output": lambda mix: (
        Net(lambda n, x: (n.mix(n.fc(x)), n.scale.exp(), torch.arange(4)), scale=weight(4), mix=mix),
        X,
    ),
    "a distribution": lambda mix: (
        Net(lambda n, x: torch.distributions.Normal(n.mix(n.fc(x)), n.s.exp()), s=weight(8), mix=mix),
        X,
    ),
    "dropout and noise": lambda mix: (
        Net(
            lambda n, x: n.mix(n.drop(n.rnn(x)[0]).sum(0) + torch.randn_like(x[0])).square().sum(),
            rnn=nn.GRU(8, 8),
            drop=nn.Dropout(),
            mix=mix,
        ),
        TIME_MAJOR,
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_independent_samples_pass_and_the_layer_that_mixes_them_is_named(kind):
    report = halved(*KINDS[kind](nn.Tanh()))
    assert report.verdict == "round_off", report
    report = halved(*KINDS[kind](centred(0)))
    assert culprit(report) == ("mismatch", "mix", "forward"), report


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"dtype": "bfloat16", "micro_batches": 3}, {"micro_batches": 4}], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_so_it_is_in_bfloat16_and_with_uneven_or_single_samples(kind, keys):
    report = halved(*KINDS[kind](nn.Tanh()), **keys)
    assert report.verdict == "round_off", report
    report = halved(*KINDS[kind](centred(0)), **keys)
    assert culprit(report) == ("mismatch", "mix", "forward"), report


@pytest.mark.parametrize(
    ("statistic", "verdict"),
    [
        (lambda y: y.mean(0), "round_off"),
        (lambda y: y.sum(0), "round_off"),
        (lambda y: y.std(0), "mismatch"),
        (lambda y: y.max(), "mismatch"),
        (lambda y: y[0], "mismatch"),  # the first part has it right
        (lambda y: y[:, 0].argmax(), "mismatch"),
        (lambda y: 1 + 2e-4 * y.std(0), "mismatch"),  # the search takes it for shared
    ],
)
def test_a_statistic_of_the_batch_must_add_up(statistic, verdict):
    report = halved(Net(lambda n, x: (n.fc(x), statistic(n.fc(x)))), randn(6, 8))
    assert report.verdict == verdict, report


def test_a_mean_over_uneven_tokens_fails_though_a_split_of_time_would_give_it_back():
    labels = torch.tensor([[1, -100, 2, -100], [0, 1, 2, 3]])
    net = Net(lambda n, x, y: functional.cross_entropy(n.fc(x).flatten(0, 1), y.flatten()))
    report = halved(net, randn(2, 4, 8), labels)
    assert report.verdict == "mismatch" and says(report, "neither the sum"), report


def test_features_are_never_taken_for_the_batch():
    assert culprit(halved(chain(mix=nn.Softmax(0)), X)) == ("mismatch", "mix", "forward")


@pytest.mark.parametrize(
    ("net", "inputs", "reason"),
    [
        (lambda: Net(lambda n, x: n.fc(x.view(4, 8))), [X], "the model raises RuntimeError"),
        (lambda: Net(lambda n, x: n.fc(x) @ x.T), [X], "cannot be joined"),
        (lambda: Net(lambda n, x: n.fc.weight * 2), [X], "that is not the batch"),
        (lambda: around(centred(0)), [TIME_MAJOR], "Either the first is the batch"),
        (
            lambda: Net(lambda n, a, b: n.fc(a).mean() + b.softmax(0).square().mean()),
            [X, X + 1],
            "shared or holds",
        ),
        (lambda: Net(lambda n, views: [n.fc(v).softmax(0) for v in views]), [[X, X + 1]], "Either the first"),
    ],
)
def test_where_the_batch_cannot_be_found_the_run_is_inconclusive(net, inputs, reason):
    report = halved(net(), *inputs)
    assert (report.verdict, report.runs.cause[0]) == ("inconclusive", "unsplit"), report
    assert reason in report.runs.summary[0]


def test_a_fault_is_still_found_where_the_batch_is_not():
    spoilt = Lambda(lambda x: x * (1 if x.dtype == torch.float64 else 1.01))
    report = halved(Net(lambda n, x: n.spoilt(x.view(4, 8)), spoilt=spoilt), X)
    assert culprit(report) == ("mismatch", "spoilt", "forward")


def test_a_known_batch_size_settles_it(run):
    text = """
        class Centred(nn.Linear):
            def forward(self, x):
                return super().forward(x - x.mean(0))
        def build():
            return Centred(8, 8)
        def inputs(batch_size):
            return torch.randn({}, 8)
    """
    assert run(text.format("batch_size, 6"), micro_batches=2).verdict == "mismatch"
    assert run(text.format("6, batch_size"), micro_batches=2).verdict == "round_off"


@pytest.mark.parametrize(
    "keys",
    [
        {"steps": 3, "optimizer": "sgd"},
        {"reference": {"micro_batches": 4, "dtype": "float32"}},
        {"micro_batches": 1, "reference": {"micro_batches": 2}},
    ],
    ids=str,
)
def test_every_side_and_step_splits_alike(keys):
    report = halved(*KINDS["time-major"](nn.Tanh()), **keys)
    assert report.verdict == "round_off" and says(report, "split along dimension 1"), report


def test_a_scalar_joins_as_the_candidates_own_model_says():
    fc = nn.Linear(8, 8)
    mean, total = Net(lambda n, x: n.fc(x).sum(1).mean(), fc=fc), Net(lambda n, x: n.fc(x).sum(), fc=fc)
    assert halved(mean, X, reference_model=total, micro_batches=4).verdict == "mismatch"
    fixed = Net(lambda n, x: n.fc(x).sum() / 4, fc=fc)
    assert halved(fixed, X, reference_model=mean).verdict == "round_off"


def test_the_search_leaves_no_mark_on_the_model():
    def forward(net, ids):
        net.calls += 1
        return net.drop(net.table(ids)) * min(net.calls, 1) * (1 + (net.calls > len(ids)))

    net = Net(forward, table=nn.Embedding(3, 8, max_norm=1.0), drop=nn.Dropout(), calls=0)
    report = halved(net, LABELS)
    assert report.verdict == "round_off", report


@pytest.mark.slow
def test_a_saved_trace_keeps_the_layout_and_an_older_one_has_it_found(run, tmp_path):
    text, folder = model_file("nn.LSTM(8, 8, 2)", "torch.randn(6, 4, 8)"), tmp_path / "trace"
    assert run(text, micro_batches=2, save_trace=str(folder)).passed
    assert run(text, load_trace=str(folder)).passed
    summary = json.loads((folder / trace.CAPTURE).read_text())
    assert summary.pop("batch_layout")["inputs"] == {"0": 1}
    (folder / trace.CAPTURE).write_text(json.dumps(summary))
    trace.seal(str(folder))
    assert run(text, load_trace=str(folder)).passed


@pytest.mark.slow
def test_an_old_release_finds_the_batch(run, old_python):
    text = model_file("nn.LSTM(8, 8, 2)", "torch.randn(6, 4, 8)")
    report = run(text, micro_batches=2, python=old_python, reference={"python": old_python})
    assert report.verdict == "round_off" and says(report, "dimension 1"), report
