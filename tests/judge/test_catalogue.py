"""A sample of the catalogue, run live, so that it can still be collected."""

import catalogue_kernels
import numpy as np
import pytest
import torch
from catalogue import PROGRAMS
from stored_evidence import Label, decisions_in, evidence_of, noting_decisions
from stored_rulings import noting_rulings

from parity_runner.verdicts import PASSES

VERDICTS = {Label.HEALTHY: PASSES, Label.WRONG_VALUE: ["mismatch"], Label.LOST_DIGITS: ["precision_loss"]}
# They are far from any limit, so another CPU's kernels give the same verdicts.
SAMPLE = [
    "sum_in_sequence sorted 4096",
    "sum_pairwise signed 65536",
    "gradient_in_sequence sorted 4096",
    "bfloat16_sum_in_bfloat16 positive 2048",
    "sum_without_last_term signed 4096",
    "sum_that_refuses_trials_without_last_term 64",
    "atomic_adds float32 4096",
    "atomic_adds_lose_an_update 1024",
    "winograd 4 16",
    "convolution_by_fft 1",
    "strassen float32 2",
    "variance_from_squares 512",
    "float16_squares_overflow 512",
    "swamped_branch_weighted_by_bit 6",
    "bfloat16_offset_between_layers 1024",
    "operands_rounded float32 11",
    "result_cut bfloat16 8",
    "visible_cast_before_a_sum 16",
    "bfloat16_addend_lost_in_each_row 256",
    "bfloat16_addend_lost_and_off_in_bit 5",
    "result_off_in_bit bfloat16 one_column 2",
    "bfloat16_attention_gradient_off_in_bit 2 3",
    "hidden_argmax bfloat16 4096",
    "hidden_relu bfloat16 256",
    "hidden_relu bfloat16 16384",
    "pool_picks_the_last_of_equals 1",
    "traced_net_off_in_bit float32 12",
    "scale_moved_to_the_next_layer_in_bit 3",
    "other_activation_in_a_branch_weighted_by_bit 4",
    "bfloat16_adam_with_a_rate_of_bit 14",
]


@pytest.mark.parametrize("name", SAMPLE)
def test_a_program_gets_the_verdict_of_its_label(name):
    program = PROGRAMS[name]
    with noting_decisions() as noted, noting_rulings(name, program.label):
        report = program.run()
    assert report.verdict in VERDICTS[program.label], report
    assert evidence_of(name, program.label, noted)


def test_the_stored_runs_are_the_catalogues():
    stored = {each.source: each.label for each in decisions_in("catalogue")}
    assert stored == {name: program.label for name, program in PROGRAMS.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_sum_in_sequence_rounds_after_each_term(dtype):
    """The labels of the sums rest on this, and torch does not promise it."""
    terms = torch.rand(3000, 4).to(dtype)
    assert np.array_equal(catalogue_kernels.in_sequence(terms), np.add.accumulate(terms.numpy())[-1])
