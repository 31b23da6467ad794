"""model=arrays: an engine's values under any names, against the torch original."""

import copy
import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import decoders
import ml_dtypes
import numpy as np
import pytest
import torch
from decoders import PLACES, Original, dumped, tokens
from nets import Lambda, chain, culprit, randn, says
from safetensors.torch import save_file
from torch import nn

from parity_runner import compare


@pytest.fixture
def check(tmp_path):
    def check_dump(values, original=None, inputs=None, **keys):
        arrays = [each[1] if isinstance(each, tuple) else each for each in values]
        np.savez(tmp_path / "dump.npz", **{f"t{number}": each for number, each in enumerate(arrays)})
        inputs = tokens() if inputs is None else inputs
        return compare(tmp_path / "dump.npz", inputs, reference_model=original or Original(), **keys)

    return check_dump


def is_coarse(name):
    return name in ("table", "head") or str(name).count(".") == 1


def test_a_right_dump_passes_and_each_pair_is_the_one_that_was_meant(check):
    values = dumped()
    np.random.RandomState(0).shuffle(values)
    report = check(values)
    assert report.verdict == "round_off", report
    pairs = report.pairs.dropna(subset="view")
    meant = [values[int(name[1:])][0] for name in pairs.candidate]
    for ours, name in zip(pairs.reference, meant, strict=True):
        ends = {"qkv": (".q (output)", ".k (output)", ".v (output)"), "mixed": (".o (input)",)}
        assert ours.endswith(ends.get(name, f"{name} (output)"))
    assert {"reshaped", "transposed", "slice"} <= set(pairs["view"]) and len(pairs) == 35


@pytest.mark.parametrize("layer", [0, 2])
@pytest.mark.parametrize("slip", PLACES)
def test_a_slip_is_named_at_its_module(check, slip, layer):
    report = check(dumped(slip=slip, layer=layer))
    # The sum before the second norm is not in the dump.
    place = f"blocks.{layer}" if slip == "epsilon" else f"blocks.{layer}.{PLACES[slip]}"
    assert culprit(report) == ("mismatch", place, "forward"), report


def test_the_summary_has_the_dumps_own_name(check):
    values = dumped(slip="activation")
    number = [name for name, _ in values].index("blocks.1.mlp.act")
    assert f"In the candidate, that is `t{number}`" in check(values).runs.summary[0]


@pytest.mark.parametrize("slip", ["scale", "transposed"])
def test_fewer_arrays_give_a_coarser_answer_and_say_so(check, slip):
    report = check(dumped(is_wanted=is_coarse, slip=slip))
    assert culprit(report) == ("mismatch", "blocks.1", "forward"), report
    assert says(check(dumped(is_wanted=is_coarse)), "At worst, a fault is placed in `blocks.0`, among")


def test_the_output_alone_is_enough(check):
    def is_last(name):
        return name == "head"

    assert check(dumped(is_wanted=is_last)).verdict == "round_off"
    assert culprit(check(dumped(is_wanted=is_last, slip="scale"))) == ("mismatch", "", "forward")


def test_a_hidden_cast_is_lost_precision_unless_it_was_asked_for(check):
    report = check(dumped(slip="float16"))
    assert culprit(report) == ("precision_loss", "blocks.1.mlp.act", "forward"), report
    assert "set dtype=float16" in report.runs.summary[0]
    assert check(dumped(slip="float16"), dtype="float16").verdict == "round_off"


def test_a_few_wrong_constants_are_not_taken_for_their_rounding(check):
    rates = 10000.0 ** -(torch.arange(4) / 4)

    def turned(x, rates=rates):
        return x * (torch.arange(64)[:, None] * rates.to(x)).cos().repeat(1, 8)

    x = randn(64, 32)
    for base in (10010, 10030, 10100):
        wrong = turned(x, base ** -(torch.arange(4) / 4))
        assert check([wrong.numpy()], chain(turn=Lambda(turned)), x).verdict == "mismatch"


@pytest.mark.parametrize("is_wanted", [lambda name: name != "head", lambda name: "0" in str(name)])
def test_a_dump_without_the_output_never_passes(check, is_wanted):
    report = check(dumped(is_wanted=is_wanted))
    assert report.verdict == "inconclusive" and "output `logits`" in report.runs.summary[0], report


def test_nor_does_one_with_only_the_last_tokens_output(check):
    *inner, (_, logits) = dumped()
    assert check([*inner, logits[:, -1]]).verdict == "inconclusive"


def test_nor_does_one_of_another_batch(check):
    report = check(dumped(tokens().flip(1) // 2), inputs=tokens() // 2 + 25)
    assert report.verdict == "inconclusive" and "save_batch" in report.runs.summary[0], report
    assert not any(words in str(report) for words in ("Culprit", "0 layers", "smallest visible")), report


@pytest.mark.parametrize(
    "spoil", [lambda y: y[..., ::-1], lambda y: y[::-1], lambda y: y * np.nan, lambda y: -y]
)
def test_a_spoilt_output_is_a_mismatch(check, spoil):
    *inner, (_, logits) = dumped()
    assert culprit(check([*inner, spoil(logits)])) == ("mismatch", "head", "forward")


def test_a_product_before_its_bias_is_not_taken_for_the_layers_output(check):
    report = check(dumped(is_wanted=lambda name: not str(name).endswith(("up", "down", ".o"))))
    assert report.verdict == "round_off", report
    assert not report.pairs.dropna(subset="view").reference.str.contains(r"\.(?:up|down|o) \(output").any()


@pytest.mark.parametrize(("last_factor", "verdict"), [(1, "mismatch"), (1 / 8, "round_off")])
def test_a_large_factor_is_a_fault_unless_it_is_undone(check, last_factor, verdict):
    net, x = chain(first=nn.Linear(16, 32), last=nn.Linear(32, 8, bias=False)), randn(24, 16)
    with torch.no_grad():
        hidden = net.first(x) * 8
        report = check([hidden.numpy(), (net.last(hidden) * last_factor).numpy()], net, x)
    assert report.verdict == verdict and report.culprit_module in ("first", None), report


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(16, 4), nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        self.chosen, total = chosen.sort().values, torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            token, rank = torch.where(chosen == number)
            total.index_add_(0, token, expert(x[token]) * weights[token, rank, None])
        return total


@pytest.mark.parametrize(("factor", "is_fault"), [(1, False), (1.3, True)])
def test_a_route_that_rounding_flips_is_no_fault(check, factor, is_fault):
    original, x, values = Experts(), randn(1024, 16), []
    engine = copy.deepcopy(original).bfloat16()
    for layer in (engine.router, *engine.experts):
        layer.register_forward_hook(lambda layer, given, output: values.append(output))
    values.append(engine(x.bfloat16()) * factor)
    original(x)
    assert not torch.equal(engine.chosen, original.chosen)
    report = check([each.detach().float().numpy() for each in values], original, x, dtype="bfloat16")
    assert (report.verdict == "mismatch") == is_fault, report


@pytest.mark.parametrize(
    ("spare", "verdict"),
    [
        (lambda y, bias: 2 * (y / 2).tanh(), "inconclusive"),
        (lambda y, bias: y + randn(64, 24) / 50, "inconclusive"),
        (lambda y, bias: y - bias, "round_off"),
        (lambda y, bias: randn(64, 24), "round_off"),
    ],
)
def test_a_spare_array_that_may_be_the_real_output_is_no_pass_wherever_it_lies(check, spare, verdict):
    net, x = chain(last=nn.Linear(16, 24)), randn(64, 16)
    with torch.no_grad():
        assert check([spare(net(x), net.last.bias).numpy(), net(x).numpy()], net, x).verdict == verdict


@pytest.mark.parametrize("factor", [1, 1.01])
def test_the_mask_does_not_cover_a_decoders_tokens(check, factor):
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(1000, 16)

        def forward(self, input_ids, attention_mask, decoder_input_ids):
            source = (self.table(input_ids) * attention_mask[..., None]).mean(1, keepdim=True)
            return (self.table(decoder_input_ids) + source).tanh()

    net, mask = Translator(), (torch.arange(12) < torch.tensor([[12], [9]])).long()
    inputs = {"input_ids": tokens(), "attention_mask": mask, "decoder_input_ids": tokens().flip(1)}
    output = net(**inputs).detach()
    output[1, 9:] *= factor
    assert check([output.numpy()], net, inputs).passed == (factor == 1)


def test_a_second_output_is_not_blamed_for_a_gross_fault_long_before_it(check):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.pooler = nn.ModuleList(nn.Linear(16, 16) for _ in range(4)), nn.Linear(16, 8)

        def states(self, x):
            states = [x := block(x) for block in self.blocks]
            return [*states, self.pooler(x)]

        def forward(self, x):
            return tuple(self.states(x)[-2:])

    original, x = Pooled(), randn(24, 16)
    engine = copy.deepcopy(original)
    engine.blocks[1].weight.data = engine.blocks[1].weight.data.T * 3
    report = check([each.detach().numpy() for each in engine.states(x)], original, x)
    assert culprit(report) == ("mismatch", "blocks.1", "forward"), report


def test_an_empty_output_needs_no_partner(check):
    layer, x = nn.Linear(16, 8), randn(24, 16)
    original = chain(first=layer, last=Lambda(lambda y: (y, y[:0])))
    assert check([layer(x).detach().numpy()], original, x).verdict == "round_off"


def test_a_relus_output_is_not_taken_for_its_input(check):
    net, x = chain(first=nn.Linear(16, 32), act=nn.ReLU(), last=nn.Linear(32, 8)), randn(24, 16)
    net.first.bias.data += 1
    with torch.no_grad():
        hidden = net[:2](x)
        assert check([hidden.numpy(), hidden.T.numpy(), net(x).numpy()], net, x).verdict == "round_off"


@pytest.mark.parametrize(("slip", "verdict"), [(None, "round_off"), ("scale", "mismatch")])
def test_samples_that_ran_alone_pair_with_a_padded_batch(check, slip, verdict):
    ids, lengths = tokens(3), [12, 9, 5]
    mask = (torch.arange(12) < torch.tensor(lengths)[:, None]).long()
    values = [each for row, n in zip(ids, lengths, strict=True) for each in dumped(row[None, :n], slip=slip)]
    report = check(values, inputs={"input_ids": ids, "attention_mask": mask})
    assert report.verdict == verdict and report.culprit_module == (slip and "blocks.1.attention"), report
    assert check(values, inputs=ids).verdict != "round_off"  # without the mask, positions are missing


class Mixing(nn.Linear):
    def forward(self, x, attention_mask):
        return super().forward(x + (x * attention_mask[..., None]).mean(1, keepdim=True)).tanh()


def test_a_fault_does_not_spread_to_later_layers_through_the_padding(check):
    layers, mask = (
        nn.ModuleList(Mixing(16, 16) for _ in range(3)),
        torch.tensor([[1] * 12, [1] * 7 + [0] * 5]),
    )

    def original(x, attention_mask):
        for layer in layers:
            x = layer(x, attention_mask)
        return x

    values = [randn(2, 12, 16)]
    for layer, factor in zip(layers, (1.01, 1, 1), strict=True):
        values.append(layer(values[-1], mask).detach() * factor)
    report = check([each.numpy() for each in values], original, (values[0], mask))
    assert list(report.tensors.query("verdict == 'mismatch'").module) == ["layers.0"], report


def test_a_mask_that_is_made_by_arithmetic_hides_no_fault(check):
    def attended(x, mask):
        return (x @ x.T + (1 - mask.to(x)) * -1e9).softmax(-1) @ x

    x, mask = randn(12, 16) / 3, torch.ones(12, 12).tril().long()
    for factor, verdict in ((1, "round_off"), (1.0001, "mismatch")):
        values = attended(x, mask) * (1 + (factor - 1) * randn(12, 16, seed=1))
        assert check([values.numpy()], attended, (x, mask)).verdict == verdict


def in_bfloat16(slope=1.0):
    """The values of the original, run in bfloat16."""
    model, values = Original().bfloat16(), []
    model.blocks[1].mlp.act = Lambda(lambda x: nn.functional.silu(x) * slope)
    for module in model.modules():
        module.register_forward_hook(lambda module, args, y: values.append(y) if torch.is_tensor(y) else None)
    with torch.no_grad():
        model(tokens())
    return values


def test_a_bfloat16_dump_is_judged_in_bfloat16(check, tmp_path):
    def as_numpy(values):
        return [each.float().numpy().astype(ml_dtypes.bfloat16) for each in values]

    report = check(as_numpy(in_bfloat16()))
    assert report.verdict == "round_off" and "bfloat16 round-off" in report.runs.summary[0], report
    save_file(
        {str(n): each.clone() for n, each in enumerate(in_bfloat16(1.05))}, tmp_path / "dump.safetensors"
    )
    report = compare(tmp_path / "dump.safetensors", tokens(), reference_model=Original())
    assert culprit(report) == ("mismatch", "blocks.1.mlp.act", "forward"), report
    widened = [each.float().numpy() for each in in_bfloat16()]
    assert (
        check(widened).verdict == "precision_loss" and check(widened, dtype="bfloat16").verdict == "round_off"
    )


def test_the_bits_of_bfloat16_get_a_hint_that_works(check):
    bits = [each.contiguous().view(torch.uint16).numpy() for each in in_bfloat16()]
    report = check(bits)
    assert report.verdict == "inconclusive" and says(report, "array.view('V2')"), report
    assert check([each.view("V2") for each in bits]).verdict == "round_off"


def test_a_second_output_must_be_there_or_be_exempt(check):
    net, x = chain(first=nn.Linear(8, 16), extra=nn.Linear(16, 4)), randn(12, 8)

    def original(x):
        hidden = net.first(x)
        return hidden, net.extra(hidden)

    values = [net.first(x).detach().numpy()]
    assert check(values, original, x).verdict == "inconclusive"
    assert check(values, original, x, tolerance={"exempt": ["net.extra"]}).verdict == "round_off"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "round_off"), (1.01, "mismatch")])
def test_an_input_that_is_returned_is_checked_too(check, factor, verdict):
    x = randn(12, 8)
    assert check([x.tanh().numpy(), x.numpy() * factor], lambda x: (x.tanh(), x), x).verdict == verdict


def test_an_output_with_as_many_classes_as_tokens_has_no_padding(check):
    mask = torch.tensor([[1] * 12, [1] * 7 + [0] * 5])

    def pooled(x, attention_mask):
        return (x * attention_mask[..., None]).sum(1)

    x = randn(2, 12, 12)
    assert check([(pooled(x, mask) * (1.1 - 0.1 * mask)).numpy()], pooled, (x, mask)).verdict == "mismatch"


def test_a_step_after_the_output_may_be_the_real_output(check):
    values = dumped()
    values.append(2 * np.tanh(values[-1][1] / 2))
    assert check(values).verdict == "inconclusive"
    assert check(values, tolerance={"exempt": [f"t{len(values) - 1}"]}).verdict == "round_off"


@pytest.mark.parametrize(("slip", "verdict"), [(None, "round_off"), ("scale", "mismatch")])
def test_one_narrow_array_does_not_make_the_others_coarse(check, slip, verdict):
    values = [
        each.astype("float16") if name == "blocks.0.mlp.act" else each for name, each in dumped(slip=slip)
    ]
    assert check(values).verdict == verdict


def test_a_folder_as_people_save_it(tmp_path):
    folder = tmp_path / "my dump"
    (folder / "layer").mkdir(parents=True)
    for number, (_, values) in enumerate(dumped()):
        stored = np.asfortranarray(values.astype(">f4")) if number % 2 else values
        np.save(folder / "layer" / f"é {number}.npy", stored)
    np.save(folder / "prompt.npy", np.array(["text"]))
    (folder / "._0.npy").write_bytes(b"a file manager's")
    assert compare(folder, tokens(), reference_model=Original()).verdict == "round_off"


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def huge_header(path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**15,)})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.npy", header.getvalue())


BAD_FILES = {
    "pickle.npz": (lambda path: np.savez(path, a=np.array([Trap(path.parent / "ran")])), "pickled objects"),
    "pickle.npy": (lambda path: np.save(path, np.array([Trap(path.parent / "ran")])), "pickled objects"),
    "torch.pt": (lambda path: torch.save(Trap(path.parent / "ran"), path), "reads an .npz"),
    "text.npz": (lambda path: path.write_text("no archive"), "damaged"),
    "cut.safetensors": (lambda path: path.write_bytes(b"\xff" * 20), "truncated"),
    "huge.npz": (huge_header, "damaged"),
    "large.npz": (lambda path: np.savez_compressed(path, a=np.zeros(10**6)), "max_trace_gb"),
    "empty.npz": (lambda path: np.savez(path), "holds no array"),
    "absent.npz": (lambda path: None, "does not exist"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_a_clear_error_and_runs_no_code(tmp_path, name):
    write, words = BAD_FILES[name]
    write(tmp_path / name)
    report = compare(tmp_path / name, randn(4, 8), reference_model=nn.Linear(8, 8), max_trace_gb=0.001)
    assert report.verdict == "error" and words in report.runs.error[0] and name in report.runs.error[0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("keys", [{"execution": "compile"}, {"steps": 2}, {"optimizer": "sgd"}])
def test_a_key_for_torch_models_is_refused(keys):
    with pytest.raises(ValueError, match="cannot go with model=arrays"):
        compare("dump.npz", tokens(), reference_model=Original(), **keys)


@pytest.mark.slow
def test_the_saved_batch_is_the_one_that_the_job_uses(tmp_path):
    (tmp_path / "original.py").write_text(
        "import torch\nfrom decoders import Original as build\ninputs = lambda: torch.randint(50, (2, 12))"
    )

    def command(*keys):
        words = [sys.executable, "-m", "parity_runner", "reference.model.path=original.py", "seed=3", *keys]
        env = {**os.environ, "PYTHONPATH": str(Path(decoders.__file__).parent)}
        return subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert "input_ids (int64 [2, 12])" in command("save_batch=batch.npz").stdout
    ids = torch.tensor(np.load(tmp_path / "batch.npz")["input_ids"])
    np.savez(tmp_path / "dump.npz", *(values for _, values in dumped(ids)))
    assert command("model=arrays", "model.path=dump.npz").returncode == 0
    assert 'id="pairs"' in next(tmp_path.glob("outputs/runs/*/report.html")).read_text()
    assert "already exists" in command("save_batch=batch.npz").stderr
