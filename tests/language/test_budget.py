"""tolerance=budget: the log-probs decide on lost digits, and the layers are ranked by their effect."""

import copy

import pytest
import torch
from language_models import plant
from nets import around, culprit, randn
from tiny_lms import changing_output, generated, prompts, storing_keys, tiny
from torch import nn

from parity_runner import compare

slow = pytest.mark.slow
DOWN, QUERY = "model.layers.1.mlp.down_proj", "model.layers.0.self_attn.q_proj"


def scored(model, max_kl=1e-3, **keys):
    tolerance = {"policy": "budget", "max_kl": max_kl}
    report = compare(model, prompts(), mode="eval", backward=False, tolerance=tolerance, **keys)
    report.row = report.runs.iloc[0]
    return report


def original():
    return tiny(use_cache=False)


def with_rounded_weights(levels):
    """By layer, how many steps its weights have on each side of zero."""
    model = original()
    for name, count in levels.items():
        weight = model.get_submodule(name).weight.data
        step = weight.abs().max() / count
        model.get_submodule(name).weight = nn.Parameter((weight / step).round() * step)
    return model


def quantised(config, model):
    torchao = pytest.importorskip("torchao.quantization")
    torchao.quantize_(model, getattr(torchao, config)())
    return model


def below_float64(change):
    return lambda y: y if y.dtype == torch.float64 else change(y)


def test_layers_are_ranked_by_their_effect_and_the_gain_is_predicted(tmp_path):
    levels = {QUERY: 15, DOWN: 31, "model.layers.0.mlp.up_proj": 31, "lm_head": 24}
    report = scored(with_rounded_weights(levels), 1e-6, reference_model=original(), output_dir=tmp_path)
    first = report.effects.iloc[0]
    assert not report.passed and report.culprit_module == first.module
    assert first.error < report.effects.error.max()

    rest = {name: count for name, count in levels.items() if name != first.module}
    mended = scored(with_rounded_weights(rest), reference_model=original())
    assert mended.verdict == "round_off" and mended.row.summary.startswith("A budget decided"), (
        mended.row.summary
    )
    assert "smallest visible fault" not in str(mended)  # a larger one may stay within the budget
    gains = [report.row.mean_kl - left for left in (first.kl_if_kept_wide, mended.row.mean_kl)]
    assert gains[0] == pytest.approx(gains[1], rel=0.3)
    page = (tmp_path / "report.html").read_text()
    assert 'id="effects"' in page and "KL divergence from the reference" in page


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (lambda y: y.index_fill(2, torch.tensor([0]), torch.nan), "mismatch"),
        (lambda y: y.view(-1, 7), "crash"),
    ],
)
def test_no_budget_excuses_a_nan_or_a_crash(change, verdict):
    model = changing_output(with_rounded_weights({QUERY: 100}), DOWN, below_float64(change))
    report = scored(model, max_kl=100, reference_model=original())
    assert (report.verdict, report.culprit_module) == (verdict, DOWN), report


class TwoHeads(nn.Module):
    def __init__(self, value=None):
        super().__init__()
        self.table, self.head, self.value = nn.Embedding(96, 8), nn.Linear(8, 96), value and nn.Linear(8, 1)

    def forward(self, input_ids, attention_mask):
        hidden = self.table(input_ids)
        return {"logits": self.head(hidden), **({"value": self.value(hidden)} if self.value else {})}


def test_no_budget_excuses_an_output_that_is_missing_or_that_it_does_not_measure():
    model = TwoHeads(value=True)
    lacking = copy.deepcopy(model)
    lacking.value = None
    assert scored(lacking, reference_model=model).verdict == "mismatch"
    report = scored(changing_output(model, "value", below_float64(lambda y: y * 1.01)))
    assert culprit(report) == ("mismatch", "value", "forward") and report.culprits.modules[0] == ["value"]


def test_no_budget_excuses_a_slip_in_decoding():
    report = generated(plant(tiny(), "cache"), tolerance={"policy": "budget", "max_kl": 100})
    assert (report.verdict, report.culprit_module) == ("mismatch", "model.layers.1.self_attn")


def test_no_budget_excuses_a_kernel_that_is_wrong_only_while_decoding():
    spoil = below_float64(lambda y: y * 1.05 if y.size(1) == 1 else y)
    assert culprit(generated(changing_output(tiny(), DOWN, spoil), tolerance="budget"))[:2] == (
        "mismatch",
        DOWN,
    )


@slow
@pytest.mark.parametrize(("slip", "verdict"), [(None, "round_off"), ("cache", "mismatch")])
def test_a_cache_of_integers_hides_no_slip(slip, verdict):
    model = storing_keys(tiny(), lambda keys: (keys * 32).round().to(torch.int8).to(keys.dtype) / 32)
    report = generated(plant(model, slip), tolerance="budget")
    assert report.verdict == verdict, report


def test_the_divergence_is_that_of_the_users_own_constants():
    model, plain, batch = with_rounded_weights({DOWN: 15}), original(), prompts()
    own, true = (each(**batch).logits.detach().double().log_softmax(2) for each in (model, plain))
    kl = (true.exp() * (true - own)).sum(2)[batch["attention_mask"] == 1].mean()
    assert scored(model, reference_model=plain).row.mean_kl == pytest.approx(float(kl), rel=1e-3)


@slow
def test_weights_that_were_rescaled_before_quantising():
    model, scales = original(), torch.linspace(0.3, 3, 32)
    layer = model.model.layers[0]
    layer.post_attention_layernorm.weight.data /= scales
    layer.mlp.up_proj.weight.data *= scales
    layer.mlp.gate_proj.weight.data *= scales
    assert scored(quantised("Int8WeightOnlyConfig", model), reference_model=original()).passed


@slow
def test_a_wrong_scale_is_more_than_quantising_explains():
    model = tiny()  # with a cache among its outputs
    model.get_submodule(DOWN).weight.data *= 1.2
    report = compare(
        quantised("Int8WeightOnlyConfig", model), prompts(), reference_model=tiny(), backward=False
    )
    assert culprit(report) == ("mismatch", DOWN, "forward"), report


def test_a_budget_needs_a_vocabulary():
    report = compare(around(nn.Tanh()), randn(4, 8), tolerance="budget")
    assert report.verdict == "error" and "needs a model that scores a vocabulary" in report.runs.summary[0]


@slow
@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_torchao_loses_precision_and_passes_within_a_budget(config):
    model = quantised(config, original())
    for keys in ({"dtype": "float32"}, {"dtype": "bfloat16"}, {"generate": {"tokens": 6}}):
        strict = compare(model, prompts(), reference_model=original(), mode="eval", backward=False, **keys)
        assert (strict.verdict, strict.runs.cause[0]) == ("precision_loss", "quantization"), strict
    assert scored(model, reference_model=original()).passed
    decoding = generated(model, {"use_cache": True}, reference_model=original(), tolerance="budget")
    assert decoding.passed and decoding.effects.share.sum() == pytest.approx(1)


@slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "precision_loss"), (1.05, "mismatch")])
def test_rounding_to_integers_explains_noise_but_no_factor(factor, verdict):
    rounding = below_float64(lambda y: (y * 256).round() / 256 * factor)
    report = generated(changing_output(tiny(), DOWN, rounding))
    assert (report.verdict, report.culprit_module) == (verdict, DOWN), report
