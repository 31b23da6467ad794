"""A script is offered only if it shows the fault."""

import pytest
from nets import assert_reproduces, culprit, model_file, says

LAYER = """
import os
FAULTY = not os.environ.get("FIXED")

class Layer(nn.Module):
    def forward(self, x):
        is_faulty = FAULTY and x.dtype == torch.float32
        {body}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layers = nn.Linear(8, 8), nn.ModuleDict({{{name!r}: Layer()}})

    def forward(self, x):
        (layer,) = self.layers.values()
        return {{{name!r}: [layer(self.first(x)), layer(self.first(-x))]}}
"""


def net_with(body, name="layer"):
    return model_file("Net()", before=LAYER.format(body=body, name=name))


@pytest.mark.parametrize(
    "body",
    [
        "return x.argmax(1) if is_faulty else x.argmin(1)",
        "return x * (2 if is_faulty and not torch.is_grad_enabled() else 1)",
        "return x.masked_fill(x > 1, float('nan')) if is_faulty else x * 1",
        "return x.masked_fill(x > 1, 0 if is_faulty else -float('inf'))",
    ],
    ids=["integers", "without gradients", "NaN", "lost infinity"],
)
@pytest.mark.slow
def test_the_script_shows_it(run, body):
    report = run(net_with(body), backward=False)
    assert culprit(report) == ("mismatch", "layers.layer", "forward")
    assert_reproduces(report)


def test_a_fault_that_needs_an_earlier_call_gets_the_enclosing_calls_script(run):
    body = "return x * (vars(self).setdefault('stale', x) if is_faulty else x)"
    report = run(net_with(body), backward=False)
    assert culprit(report) == ("mismatch", "layers.layer", "forward")
    assert_reproduces(report)
    assert "pass of the model" in (report.folder / report.culprits.reproducer[0]).read_text()


def test_a_script_that_does_not_show_the_fault_is_not_offered(run):
    report = run(net_with("return x * (2 if is_faulty and __name__ != 'model_file' else 1)"))
    assert report.verdict == "mismatch" and report.culprits.reproducer.isna().all()
    assert says(report, "no reproducer for `layers.layer`")
    assert not list(report.folder.glob("reproducers/*"))


def test_names_are_text_in_a_script(run):
    report = run(net_with("return x * (2 if is_faulty else 1)", name='"""\\N{x}\nraise \'{0}\' é'))
    assert_reproduces(report)
