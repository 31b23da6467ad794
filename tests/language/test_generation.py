"""Decoding with a model's own generate(), against one plain pass for each prompt."""

import inspect

import pytest
import torch
from language_models import FROM_TOKEN, plant
from nets import says
from tiny_lms import changing_output, generated, prompts, storing_keys, tiny, with_methods

from parity_runner import compare
from parity_runner.worker.protocol.schema import Generate

slow = pytest.mark.slow
DOWN = "model.layers.1.mlp.down_proj"
IN_FLOAT64 = "In float64, decoding gives the scores of a plain pass."


def place_of(report):
    return report.verdict, report.culprit_module, report.row.culprit_prompt, report.row.culprit_token


def when_decoding(change, only_in=None):
    return lambda y: change(y) if y.size(1) == 1 and only_in in (None, y.dtype) else y


def test_the_figures_are_those_of_a_plain_script():
    model, batch = tiny().eval().bfloat16(), prompts()
    for weight in model.parameters():  # so that no constant is varied
        weight.data += 0.05 * torch.randn_like(weight)
    report = generated(model)
    assert report.verdict == "round_off" and says(report, IN_FLOAT64), report

    output = model.generate(**batch, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    own, new = torch.stack(output.logits, 1).double().log_softmax(2), output.sequences[:, 9:]
    alone = [row[None, first:-1] for row, first in zip(output.sequences, (0, 5, 2), strict=True)]
    true = torch.cat([model.double()(each).logits[:, -6:] for each in alone]).log_softmax(2).detach()
    kl, gaps = (true.exp() * (true - own)).sum(2), (own - true).gather(2, new[..., None]).abs()
    assert report.tokens.token.tolist() == new.flatten().tolist()
    assert report.tokens.kl.tolist() == pytest.approx(kl.flatten().tolist(), rel=0.01)
    figures = report.row.mean_kl, report.row.max_kl, report.row.max_log_prob_gap
    assert figures == pytest.approx([float(each) for each in (kl.mean(), kl.max(), gaps.max())], rel=0.01)
    assert 1 / 3 < report.row.mean_kl / report.row.round_off_mean_kl < 3


@pytest.mark.parametrize(
    ("kind", "slip", "module", "prompt"),
    [
        ("llama", "position", "model.rotary_emb", 1),
        ("llama", "mask", "model.layers.0.self_attn", 2),
        ("t5", "cache", "decoder.block.1.layer.0.SelfAttention", 3),
        pytest.param("llama", "cache", "model.layers.1.self_attn", 3, marks=slow),
        pytest.param("gpt2", "position", "transformer.wpe", 1, marks=slow),
        pytest.param("t5", "position", "decoder.block.0.layer.0.SelfAttention", 1, marks=slow),
        pytest.param("t5", "mask", "decoder.block.0.layer.1.EncDecAttention", 2, marks=slow),
    ],
)
def test_a_slip_is_named_with_its_prompt_and_token_even_in_bfloat16(kind, slip, module, prompt):
    varied = {"do_sample": True, "temperature": 10.0}  # a run of equal tokens would hide a stale entry
    report = generated(plant(tiny(kind), slip), varied, dtype="bfloat16")
    assert place_of(report) == ("mismatch", module, prompt, FROM_TOKEN), report
    assert f"prompt {prompt}, at generated token {FROM_TOKEN}" in report.row.summary


def test_a_culprit_in_attention_has_the_attentions_own_line():
    model = plant(tiny(), "mask")
    lines, first = inspect.getsourcelines(type(model.model.layers[0].self_attn))
    path, _, line = generated(model).culprits.source[0].rpartition(":")
    assert path.endswith("modeling_llama.py") and first < int(line) < first + len(lines)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e-4), pytest.param("bfloat16", 0.05, marks=slow)])
def test_a_kernel_that_is_wrong_for_one_token_in_one_dtype(dtype, size):
    spoil = when_decoding(lambda y: y + size * y.roll(1, -1), getattr(torch, dtype))
    report = generated(changing_output(tiny(), DOWN, spoil), dtype=dtype)
    assert place_of(report) == ("mismatch", DOWN, 1, 2) and says(report, IN_FLOAT64), report


def test_a_fault_of_float64_alone_is_not_the_candidates():
    report = generated(changing_output(tiny(), DOWN, when_decoding(lambda y: y * 1.1, torch.float64)))
    assert report.passed and says(report, "not compared in float64"), report


def test_positions_that_padding_shifts_alike_are_no_fault():
    model = tiny()
    forward = type(model.model.rotary_emb).forward
    # Rotary attention depends only on the distances between positions.
    with_methods(
        model.model.rotary_emb, forward=lambda self, x, position_ids: forward(self, x, position_ids + len(x))
    )
    assert generated(model).passed
    assert place_of(generated(plant(model, "cache"))) == (
        "mismatch",
        "model.layers.1.self_attn",
        3,
        FROM_TOKEN,
    )


def test_a_prompt_ends_at_its_end_of_text_token():
    tokens = generated(tiny()).tokens
    end = int(tokens.token[tokens.prompt == 2].iloc[1])
    report = generated(tiny(), {"eos_token_id": end})
    assert report.passed and report.tokens.groupby("prompt").size().tolist()[:2] == [6, 2], report


def test_sampling_from_a_static_cache():
    args = {
        "do_sample": True,
        "temperature": 2.0,
        "num_return_sequences": 2,
        "cache_implementation": "static",
    }
    report = generated(tiny(), args)
    assert report.passed and report.tokens.groupby("prompt").size().tolist() == [12] * 3, report
    assert report.tokens.token[:6].tolist() != report.tokens.token[6:12].tolist()


@slow
@pytest.mark.parametrize(
    ("kind", "changes", "args", "keys"),
    [
        ("llama", {"use_cache": False}, {}, {}),
        ("llama", {"attn_implementation": "eager"}, {"prefill_chunk_size": 4}, {"dtype": "bfloat16"}),
        ("llama", {}, {}, {"tokens": 1}),
        ("llama", {}, {}, {"tokens": 40}),
        ("gpt2", {}, {}, {"dtype": "float64"}),
        ("mistral", {"sliding_window": 5, "num_key_value_heads": 2}, {}, {}),
        ("mixtral", {"num_local_experts": 4, "num_key_value_heads": 2}, {}, {"dtype": "bfloat16"}),
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32}, {"use_cache": False}, {}),
        ("bloom", {}, {}, {}),
        ("mamba", {"state_size": 4}, {}, {}),
        ("bart", {}, {"do_sample": True, "num_return_sequences": 2}, {}),
    ],
)
def test_right_decoding_passes_with_its_layers_compared(kind, changes, args, keys):
    model = tiny(kind, **changes)
    report = generated(model, args, **keys)
    assert report.passed and says(report, IN_FLOAT64), report
    compared = set(report.tensors.module[report.tensors.verdict != "inconclusive"])
    called = {name for name, module in model.named_modules() if "Norm" in type(module).__name__}
    assert called <= compared


@slow
def test_an_adapter_that_wraps_the_model():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    assert generated(peft.get_peft_model(tiny(), config)).passed
    report = generated(peft.get_peft_model(plant(tiny(), "cache"), config))
    assert report.culprit_module == "base_model.model.model.layers.1.self_attn"


@slow
@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (lambda keys: keys.bfloat16().to(keys.dtype), "narrowing"),
        (lambda keys: (keys * 64).round() / 64, "quantization"),
    ],
)
def test_a_cache_with_fewer_digits_is_a_loss_of_precision(stored, cause):
    report = generated(storing_keys(tiny(), stored))
    assert (*place_of(report), report.row.cause) == (
        "precision_loss",
        "model.layers.1.self_attn",
        1,
        2,
        cause,
    )


def test_padding_on_the_right_is_named():
    report = generated(tiny(), batch=prompts(on_the_left=False))
    assert report.verdict == "mismatch" and "padded on the right" in report.row.summary


def test_a_crash_while_decoding_names_its_layer():
    report = generated(changing_output(tiny(), DOWN, when_decoding(lambda y: y.view(-1, 7))))
    assert (report.verdict, report.culprit_module) == ("crash", DOWN)


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        (tiny, {"temprature": 1}, "Check generate.args. ValueError"),
        (lambda: tiny("gpt2", n_positions=12), {}, "Both sides raise"),
        (lambda: tiny().model, {}, "LlamaModel has none"),
    ],
)
def test_what_cannot_generate_is_an_error(model, args, message):
    report = generated(model(), args)
    assert report.verdict == "error" and message in report.row.summary, report


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"generate": {"tokens": 0}}, "generate.tokens"),
        ({"generate": {"tokens": 2, "args": {"num_beams": 2}}}, "num_beams is not supported"),
        ({"generate": {"tokens": 2, "args": {"max_length": 2}}}, "generate.tokens decides"),
        ({"generate": {"tokens": 2}, "optimizer": "sgd"}, "optimizer cannot go with generate.tokens"),
    ],
)
def test_keys_that_do_not_suit_generation(keys, message):
    with pytest.raises(ValueError, match=message):
        compare(torch.nn.Identity(), torch.ones(1), **keys)


@slow
def test_a_candidate_that_dies_while_decoding_is_a_crash(run):
    text = """
        import os

        class Dying(nn.Embedding):
            def forward(self, input_ids, attention_mask):
                return super().forward(input_ids)

            def generate(self, **kwargs):
                os._exit(1)

        build = lambda: Dying(8, 8)
        inputs = lambda: torch.randint(8, (2, 3))
    """
    report = run(text, generate=Generate(2))
    assert (report.verdict, report.row.cause) == ("crash", "died"), report
