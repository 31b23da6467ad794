"""Where the judge's answer is not a run's label, and what no real decision pins. Each list must be exact."""


def rungs(ladder, *sizes):
    return [f"{ladder} {size}" for size in sizes]


# Runs by their sources, under the reason.

HEALTHY_WITH_A_MISMATCH = {
    "The first replay takes the two models' insides for the same. Their results agree, so it is set aside.": (
        rungs("scale_moved_to_the_next_layer_in_bit", *range(3, 11))
    ),
}

HEALTHY_WITH_LOST_PRECISION = {
    "The order is honest, but its roundings all go one way, and the sum does lose digits.": [
        *rungs("sum_in_sequence falling", 4096, 8192, 16384, 32768),
        *rungs("sum_in_sequence heavy_tailed", 16384, 32768),
        *rungs("sum_in_sequence near_equal", 65536, 131072),
    ],
    "torch's CPU kernels add these gradients up in bfloat16, and the sums do stall.": [
        "healthy maxvit_t bfloat16 train 0",
        "healthy maxvit_t bfloat16 eval 0",
    ],
}

MISSED = {
    "It is within what an ordinary kernel's rounding is allowed.": [
        "result_rounded bfloat16 7",
        "result_rounded float32 18",
        "result_off_in_bit float32 one_element 16",
        "result_off_in_bit float32 everywhere 20",
        "quiet_column_off_in_bit bfloat16 7",
        "quiet_column_off_in_bit float32 19",
        "exp_minus_one_below_bit 6",
        *rungs("distances_from_a_product", 2, 4),
        *rungs("other_constant_off_in_bit", 24, *range(33, 39)),
    ],
    "It is within the noise of an ill-conditioned call.": [
        "bfloat16_norm_gradient_with_one_column_off_in_bit 8 5",
        "bfloat16_sigmoid_saturates_at 4",
        "float16_product_underflows_below_bit 8",
        "float16_squares_underflow_below_bit 11",
        "decoder/gemma bfloat16, narrowed forward of model.rotary_emb",
    ],
    "Another algorithm, or another order of a sum, may be as far off.": [
        "strassen bfloat16 2",
        "variance_from_squares 8",
        "exp_minus_one_below_bit 8",
        "float16_squares_underflow_below_bit 12",
        *rungs("distances_from_a_product", 8, 16),
        *rungs("operands_rounded float32", 16, 17),
        *rungs("operand_of_a_tangent_rounded", 21, 22),
        *rungs("last_row_of_an_operand_rounded bfloat16", 3, 4),
        "last_row_of_an_operand_rounded float32 14",
        *rungs("sum_without_last_term positive", 262144, 1048576),
        "decoder/qwen3_moe bfloat16, border parameter of model.layers.1.self_attn.q_norm",
    ],
    "A short sum, or a parameter's gradient, may be added up in a narrow dtype.": [
        "atomic_adds bfloat16 256",
        "bfloat16_sum_in_bfloat16 falling 64",
        "bfloat16_sum_in_bfloat16 signed 64",
        *rungs("bfloat16_sum_in_bfloat16 positive", 128, 256),
        "bfloat16_gradient_in_bfloat16 sorted 256",
        *rungs("bfloat16_gradient_in_bfloat16 positive", 256, 512),
        *rungs("sum_that_refuses_trials bfloat16 signed", 32, 64),
    ],
    "It changes no more integers than round-off can.": [
        *rungs("unobserved_argmax_with_a_class_off_in_bit", 5, 6, 7),
        *rungs("traced_argmax_with_a_class_off_in_bit", 4, 5, 6),
    ],
    "Too little is wiped out or swallowed, or not suddenly enough, or it hardly moves the outputs.": [
        "bfloat16_offset_between_layers 128",
        *rungs("bfloat16_large_offset_after_a_small", 32, 64),
        *rungs("swamped_branch_weighted_by_bit", 10, 11),
        *rungs("bfloat16_adam_with_a_rate_of_bit", 10, 11),
    ],
    "The run is inconclusive, and so no pass.": [
        "square_swamped_by_one_of_bit 40",
        *rungs("bfloat16_dump_with_noise_in_bit", 5, 6),
        "dump_of_a_wide_product_off_in_bit 17",
        "sum_that_refuses_trials bfloat16 signed 128",
        "sum_that_refuses_trials_without_last_term 16384",
        *rungs("sum_that_refuses_trials_with_a_quiet_column_off_in_bit", 1, 2),
    ],
}

LOST_DIGITS_WITH_A_MISMATCH = {
    "It is further off than the coarsest format in use would put it.": [
        "exp_minus_one_below_bit 22",
        "result_rounded bfloat16 2",
        "last_row_of_an_operand_rounded bfloat16 1",
        "operands_rounded float32 2",
        *rungs("operands_rounded bfloat16", 2, 3, 4),
        *rungs("strassen bfloat16", 3, 4),
    ],
    "In a dump, too little of the error comes from roundings that the reference can repeat.": (
        rungs("dump_with_a_rounded_input_and_hidden_roundings", 4, 6)
    ),
    "No trial can show its narrow accumulator: it refuses them.": [
        *rungs("sum_that_refuses_trials bfloat16 signed", 256, 512),
    ],
}

WRONG_VALUE_TAKEN_FOR_LOST_DIGITS = {
    "The fault is no larger than the noise that comes with it.": [
        "long_sum_off_in_bit sorted 14",
        "visible_cast_and_off_in_bit 9",
    ],
    "Short sums hide it, as they do a narrow accumulator's error.": [
        "bfloat16_norm_gradient_with_one_column_off_in_bit 8 2"
    ],
}

# By threshold, the factors that change no stored decision.
UNPINNED = {
    "SAMPLES_OF_ONE": (0.5,),
    "BEYOND_CHANCE": (0.5,),
    "MANY": (0.5,),
    "SPREAD_NOISE": (2,),
    "PART_DEVIATIONS": (0.5,),
    "PART_NUDGES": (0.5,),
    "FLIP_MARGIN": (2,),
    "ONE_WAY": (0.5,),
    "HEAVY_TAIL": (2,),
    "STAGNATION": (0.5,),
    "MOST_CONCENTRATED": (0.5,),
    "HOLDS_FLIPS": (0.5,),
    "A_WHOLE_GRADIENT": (2,),
    "MAY_BE_MISSED": (0.5,),
    "FEW_FLIPS": (0.5, 2),
    "MORE_FLIPS": (0.5, 2),
    "EVERYWHERE": (2,),
    "SPOT_TRIALS": (0.5,),
    "EXACT_COUNT": (0.5, 2),
    "SPOILT": (0.5, 2),
    "HAS_TRUE_VALUES": (2,),
    "STEADY": (0.5, 2),
}
