"""Jobs on real processes, which talk through gloo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from nets import culprit, says

from parity_runner.config.validate import ConfigError, checked
from parity_runner.views.files import write_report
from parity_runner.worker.protocol.schema import Job, Model, Reference, Tolerance

HERE = Path(__file__).parent
slow = pytest.mark.slow


@pytest.fixture
def spread(run):
    def run_way(way, slip=None, file="spread_lm.py", ranks=2, **keys):
        return run(Model("file", path=str(HERE / file), args={"way": way, "slip": slip}), ranks=ranks, **keys)

    return run_way


def cases(*rows, quick=0):
    """All but the first `quick` are slow."""
    return [
        pytest.param(*row, marks=[slow] * (n >= quick), id=f"{row[0]}-{row[1]}") for n, row in enumerate(rows)
    ]


TRAINS = {"optimizer": "adamw", "steps": 2, "clip_grad_norm": 0.1, "end_to_end": False}


@pytest.mark.parametrize(
    ("way", "keys"),
    cases(
        ("by_hand", {"dtype": "bfloat16"}),
        ("shards", TRAINS),
        ("replicas", {**TRAINS, "optimizer": "file"}),
        ("flat_shards", TRAINS),
        ("tensors", TRAINS),
        ("stages", TRAINS),
        ("split_loss", {}),
        ("context", {"dtype": "bfloat16"}),
        ("experts", {"dtype": "bfloat16"}),
        ("shards_of_tensors", {"ranks": 4}),
        ("data_and_stages", {"ranks": 4}),
        quick=2,
    ),
)
def test_a_right_model_passes(spread, way, keys):
    report = spread(way, **keys)
    assert report.verdict == "round_off" and says(report, "compute what one device does"), report


@pytest.mark.parametrize(
    ("way", "slip", "cause", "module", "phase", "words"),
    cases(
        ("by_hand", "no_sum", "not_summed", "layers.1.mixer.back", "forward", "not summed over the ranks"),
        ("replicas", "kernel", "wrong_value", "layers.1.first", "forward", "on rank 1. In float64"),
        ("by_hand", "no_sum_of_gradients", "not_summed", "layers.1.feed.rise", "backward", "not summed"),
        ("by_hand", "gradient_summed_too", "wrong_factor", "layers.1.mixer", "backward", "twice the true"),
        ("by_hand", "narrow_sum", "narrowing", "layers.1.feed", "forward", "as bfloat16 does"),
        ("by_hand", "own_seeds", "copies_differ", "scores", "backward", "With dropout on"),
        ("by_hand", "other_dropout", "other_formula", "layers.1.drop", "forward", "dropout of 0.1"),
        ("replicas", "one_without_dropout", "other_formula", "layers.0.drop", "forward", "not on rank 1"),
        ("experts", "token_dropped", "other_formula", "layers.0.feed", "forward", "even in float64"),
        ("replicas", "left_out", "not_summed", "last", "backward", "`bias.grad`"),
        ("replicas", "compressed", "narrowing", "last", "backward", "as bfloat16 does"),
        ("replicas", "same_samples", "missing", "", "forward", "on no rank"),
        ("context", "mask_order", "other_formula", "layers.0.mixer", "forward", "even in float64"),
        ("experts", "not_put_back", "other_formula", "layers.0.feed", "forward", "even in float64"),
        (
            "experts",
            "experts_not_divided",
            "wrong_factor",
            "layers.1.feed.experts.3.fall",
            "backward",
            "rank 1",
        ),
        ("stages", "tie_forgotten", "not_summed", "words", "backward", "not summed"),
        quick=2,
    ),
)
def test_a_slip_is_named(spread, way, slip, cause, module, phase, words):
    report = spread(way, slip)
    verdict = "precision_loss" if cause == "narrowing" else "mismatch"
    assert (*culprit(report), report.row.cause) == (verdict, module, phase, cause), report
    assert words in report.row.summary
    assert slip != "kernel" or report.culprit_rank == report.culprits["rank"][0] == 1


SUMMED = """
import torch
from torch import distributed, nn
def build():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
def inputs():
    return torch.randn(8, 8)
def loss(y):
    return y.square().mean()
def parallelize(model):
    def step(module, x):
        loss(module(x.chunk(2)[distributed.get_rank()])).backward()
        for weight in module.parameters():
            distributed.all_reduce(weight.grad)
        module[2].bias.grad *= {factor}
    return model, step
"""


@slow
@pytest.mark.parametrize(
    ("factor", "causes"), [(1, ["wrong_factor"]), (2, ["other_formula", "wrong_factor"])]
)
def test_a_tiny_tensor_gets_the_others_factor_only_if_it_is_as_far_off(run, factor, causes):
    assert list(run(SUMMED.format(factor=factor), ranks=2).culprits.cause) == causes


@slow
def test_an_exempt_layer_is_excused_and_a_loose_policy_is_obeyed(spread):
    assert spread("replicas", "left_out", tolerance=Tolerance(exempt=["last"])).passed
    assert not spread("replicas", "never_synchronised", tolerance=Tolerance(exempt=["last"])).passed
    assert spread("replicas", "kernel", tolerance=Tolerance("assert_close", rtol=1e-2, atol=1e-3)).passed


@slow
def test_mixed_precision_passes_once_it_is_declared(spread):
    assert spread("shards", "mixed", autocast="bfloat16").verdict == "round_off"


@slow
def test_a_copy_that_a_rank_never_uses_cannot_pass(spread):
    report = spread("stages", "whole_model")
    assert report.verdict == "inconclusive" and "never uses" in report.row.summary


@slow
def test_a_buffer_that_a_step_leaves_otherwise_fails_the_step_that_uses_it(spread):
    assert says(spread("shards", "own_statistics"), "other values than one device in `centre`")
    report = spread("shards", "own_statistics", steps=2)
    assert (report.verdict, report.culprit_step) == ("mismatch", 2)


@slow
def test_copies_must_get_the_same_update(spread):
    report = spread("replicas", "own_rate", optimizer="file")
    assert (report.row.cause, report.culprit_phase, report.culprit_rank) == ("copies_differ", "update", 1)


@slow
def test_a_flat_gradient_decays_a_weight_that_one_device_leaves_alone(spread):
    report = spread("flat_shards", "spare_layer", optimizer="adamw")
    assert (*culprit(report), report.row.cause) == ("mismatch", "spare", "update", "missing"), report


@slow
def test_a_wrong_norm_for_clipping_shows_in_bfloat16(spread):
    report = spread("stages", "tie_clipped_twice", optimizer="sgd", clip_grad_norm=0.1, dtype="bfloat16")
    assert (report.verdict, report.culprit_phase) == ("mismatch", "update"), report


def test_a_preset_splits_the_batch_and_the_page_shows_each_rank(run):
    report = run("mnist_cnn", ranks=3, batch_size=4)
    views = report.pairs[report.pairs.kind == "tensor"].groupby("rank")["view"].first()
    assert report.verdict == "round_off" and [view[:4] for view in views] == ["[0:2", "[2:3", "[3:4"]
    write_report(report._tables, report.folder)
    page = (report.folder / "report.html").read_text()
    assert page.count("<tr>", page.index('id="ranks"'), page.index("Layouts")) == 4 and "[2:3" in page


@slow
def test_batch_norm_on_shares_of_the_batch_is_a_mismatch_in_training_only(run):
    assert culprit(run("mnist_bn", ranks=2, parallel="fsdp")) == ("mismatch", "bn1", "forward")
    assert run("mnist_bn", ranks=2, parallel="fsdp", mode="eval", backward=False).verdict == "round_off"


@slow
@pytest.mark.parametrize(
    ("way", "slip", "parallel", "found"),
    [
        ("tied_llama", None, "tp", ("round_off", None, None)),
        ("mixtral", None, "fsdp", ("round_off", None, None)),
        ("llama", "all_reduce", "tp", ("mismatch", "model.layers.1.self_attn.o_proj", "forward")),
    ],
)
def test_transformers_models(spread, way, slip, parallel, found):
    assert (
        culprit(spread(way, slip, "../../benchmarks/sharded_models.py", parallel=parallel, dtype="bfloat16"))
        == found
    )


def workers():
    return {child.pid for child in psutil.Process().children(recursive=True) if child.ppid() != os.getpid()}


@pytest.mark.parametrize(
    ("slip", "cause", "rank", "words"),
    cases(
        ("dies", "died", 1, "Rank 1 died in the forward pass of `layers.1.feed`"),
        ("raises", "raised", 1, "Rank 0 stood in c10d.allreduce_, in the backward pass"),
        ("stalls", "hung", 1, "Rank 1 stood in the forward pass of `layers.1.feed`"),
        ("lone_collective", "hung", 0, "Rank 0 stood in c10d.allreduce_, in the forward pass"),
        quick=1,
    ),
)
def test_a_rank_that_stops_is_a_crash_and_no_process_is_left(spread, slip, cause, rank, words):
    before = workers()
    report = spread("replicas", slip, timeout=8 if cause == "hung" else 120)
    assert (report.verdict, report.row.cause, report.culprit_rank) == ("crash", cause, rank), report
    assert words in report.row.summary and workers() <= before


LISTENS = """
    import psutil

    def build():
        return nn.Linear(4, 4)

    def inputs():
        return torch.randn(2, 4)

    def parallelize(model):
        torch.distributed.barrier()
        sockets = psutil.Process().net_connections("inet")
        raise RuntimeError(sorted({each.laddr.ip for each in sockets if each.status == "LISTEN"}))
"""


@slow
def test_ranks_listen_on_loopback_only_and_an_error_in_parallelize_is_shown(run):
    report = run(LISTENS, ranks=2)
    assert report.verdict == "error" and "RuntimeError: ['127.0.0.1']" in report.row.summary


@slow
@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"parallel": "tp"}, "has none"),
        ({"parallel": "file"}, "defines parallelize"),
        ({"batch_size": 1}, "ranks=2 needs as many samples"),
    ],
)
def test_a_job_that_cannot_be_spread_says_why(run, keys, words):
    report = run("mnist_mlp", ranks=2, **keys)
    assert report.verdict == "error" and words in report.row.summary


@slow
def test_an_old_release_is_refused(run, old_python):
    report = run("mnist_mlp", ranks=2, python=old_python)
    assert report.verdict == "error" and "needs torch 2.4" in report.row.summary


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"ranks": 0}, "whole number"),
        ({"parallel": "fspd"}, "Did you mean fsdp"),
        ({"ranks": 2, "execution": "compile"}, "in its parallelize"),
        ({"reference": Reference(ranks=2)}, "one device"),
    ],
)
def test_bad_keys_are_refused(keys, words):
    with pytest.raises(ConfigError, match=words):
        checked(Job(model=Model("builtin", "mnist_mlp"), **keys))


WATCHED = {
    "shards:mixed:alone": ("round_off", None, None),
    "replicas:autocast:plain": ("round_off", None, None),
    "replicas:own_rate:plain": ("mismatch", "words", "update"),
    "tensors::plain": ("round_off", None, None),
    "replicas:bypassed:plain": ("mismatch", "last", "backward"),
    "replicas:bypassed:alone": ("mismatch", "module.words", "update"),
    "shards:divided_twice:plain": ("mismatch", "layers.1.feed.fall", "backward"),
    "shards:last_layer:plain": ("mismatch", "scores", "forward"),
    "by_hand:clips_locally:plain": ("mismatch", "", "backward"),
    "tensors::alone": ("inconclusive", "", "forward"),
}


@slow
def test_watch_checks_a_users_own_ranks_and_leaves_their_bits(tmp_path):
    command = [sys.executable, HERE / "watched_loops.py", tmp_path / "store"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([*command, str(rank), "2", *WATCHED], stdout=subprocess.PIPE, env=environment)
        for rank in (0, 1)
    ]
    try:
        for rank in ranks:
            lines = [json.loads(line) for line in rank.communicate(timeout=600)[0].splitlines()]
            found = {
                each["job"]: (each["verdict"], each["culprit_module"], each["culprit_phase"])
                for each in lines
            }
            assert found == WATCHED, lines
            assert all(each["is_untouched"] for each in lines)
    finally:
        for rank in ranks:
            rank.kill()
