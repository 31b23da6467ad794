"""The columns of each table. Stored reports must open forever: add columns, never change or drop one."""

import pyarrow as pa

FORMAT_VERSION = 1

_TEXT, _INT, _FLOAT = pa.string(), pa.int64(), pa.float64()

RUNS = pa.schema(
    [
        ("format_version", _INT),
        ("run_id", _TEXT),
        ("started_at", pa.timestamp("ms", tz="UTC")),
        ("duration_s", _FLOAT),
        ("model", _TEXT),
        ("device", _TEXT),
        ("dtype", _TEXT),
        ("batch_size", _INT),
        ("seed", _INT),
        ("verdict", _TEXT),
        ("cause", _TEXT),
        ("exit_status", _INT),
        ("summary", _TEXT),  # the verdict and its reason, in a sentence or two
        ("culprit_module", _TEXT),
        ("culprit_phase", _TEXT),
        ("culprit_op", _TEXT),
        ("departs", _TEXT),  # candidate, reference, both or neither: which side is at odds with float64
        ("output_max_abs_diff", _FLOAT),
        ("max_abs_diff", _FLOAT),
        ("gradient_relative_diff", _FLOAT),  # end to end, all parameter gradients as one vector
        ("flipped_decisions", _INT),
        ("repeats", _INT),
        ("distinct_values", _INT),  # the most that any tensor took
        ("tensors_compared", _INT),
        ("tensors_inconclusive", _INT),
        ("smallest_visible_fault", _FLOAT),  # the median over tensors, relative
        ("error", _TEXT),  # the original error of a crash, with the user's part of its traceback
        ("notes", pa.list_(_TEXT)),
        ("candidate_warnings", pa.list_(_TEXT)),
        ("reference_warnings", pa.list_(_TEXT)),
        ("candidate_environment", _TEXT),  # JSON, a flat object
        ("reference_environment", _TEXT),
        ("config", _TEXT),  # JSON, the resolved Job
        ("overrides", pa.list_(_TEXT)),  # as typed, for this job
        ("fingerprint", _TEXT),  # of the config, code and environment
        ("output_dir", _TEXT),
        ("culprit_step", _INT),
        ("ops_on_cpu", pa.list_(_TEXT)),  # that the candidate's backend ran there, in place of its device
        ("culprit_rank", _INT),  # the first rank on which the fault shows
        ("culprit_prompt", _INT),  # where generation first goes wrong, each counted from 1
        ("culprit_token", _INT),
        ("tokens_compared", _INT),
        ("mean_kl", _FLOAT),  # in nats
        ("max_kl", _FLOAT),
        ("max_log_prob_gap", _FLOAT),  # of the chosen token
        ("top_token_agreement", _FLOAT),  # a share of the positions
        ("round_off_mean_kl", _FLOAT),  # the same four, as round-off alone gives them
        ("round_off_max_kl", _FLOAT),
        ("round_off_max_log_prob_gap", _FLOAT),
        ("round_off_top_token_agreement", _FLOAT),
    ]
)

TENSORS = pa.schema(
    [
        ("run_id", _TEXT),
        ("module", _TEXT),
        ("call", _INT),
        ("phase", _TEXT),
        ("role", _TEXT),
        ("name", _TEXT),
        ("order", _INT),  # in which the tensors were computed
        ("module_type", _TEXT),
        ("shape", pa.list_(_INT)),
        ("dtype", _TEXT),
        ("verdict", _TEXT),
        ("cause", _TEXT),
        ("exempt", pa.bool_()),
        ("statistic", _TEXT),  # the one that came closest to its allowance, or went furthest past it
        ("error", _FLOAT),  # that statistic, relative to the tensor's size
        ("allowance", _FLOAT),
        ("max_abs_diff", _FLOAT),
        ("digits", _FLOAT),
        ("worst_index", pa.list_(_INT)),
        ("smallest_visible_fault", _FLOAT),
        ("distinct_values", _INT),
        ("detail", _TEXT),
        ("step", _INT),
        ("rank", _INT),  # as `culprit_rank`
    ]
)

# A row per independent fault, the run's own culprit first. One op that fails at many layers is one row.
CULPRITS = pa.schema(
    [
        ("run_id", _TEXT),
        ("verdict", _TEXT),
        ("cause", _TEXT),
        ("modules", pa.list_(_TEXT)),
        ("module_type", _TEXT),
        ("phase", _TEXT),
        ("op", _TEXT),
        ("arguments", _TEXT),  # shapes, strides and dtypes
        ("source", _TEXT),  # file:line of the forward code
        ("pattern", _TEXT),
        ("error", _FLOAT),
        ("allowance", _FLOAT),
        ("reproducer", _TEXT),  # relative to the run's output_dir
        ("error_map", _TEXT),  # JSON, a small grid of the tensor's local errors
        ("rank", _INT),
    ]
)

# A row per node of the candidate's backward graph.
GRAPH = pa.schema(
    [
        ("run_id", _TEXT),
        ("node", _INT),
        ("grad_fn", _TEXT),
        ("next_nodes", pa.list_(_INT)),
        ("module", _TEXT),
        ("call", _INT),
        ("module_type", _TEXT),
        ("settings", _TEXT),
        ("source", _TEXT),
    ]
)

STEPS = pa.schema(
    [
        ("run_id", _TEXT),
        ("step", _INT),
        ("verdict", _TEXT),
        ("candidate_loss", _FLOAT),
        ("reference_loss", _FLOAT),
        ("weight_distance", _FLOAT),  # between the sides, each training freely
        ("twin_distance", _FLOAT),  # the same for twins that differ by round-off alone
    ]
)

# What was paired by value, and what was not. One side's name is null for a tensor that has no partner.
PAIRS = pa.schema(
    [
        ("run_id", _TEXT),
        ("kind", _TEXT),  # weight, tensor or output
        ("reference", _TEXT),
        ("candidate", _TEXT),
        ("view", _TEXT),  # how the candidate's values lie, compared with the reference's
        ("distance", _FLOAT),  # relative to the values' spread
        ("rank", _INT),  # whose piece it is
    ]
)

# A row per position at which a language model scores its vocabulary.
TOKENS = pa.schema(
    [
        ("run_id", _TEXT),
        ("prompt", _INT),
        ("position", _INT),
        ("token", _INT),
        ("log_prob", _FLOAT),
        ("reference_log_prob", _FLOAT),
        ("kl", _FLOAT),
        ("log_prob_gap", _FLOAT),
        ("top_agrees", pa.bool_()),
        ("round_off_kl", _FLOAT),
        ("round_off_log_prob_gap", _FLOAT),
        ("round_off_top_agrees", pa.bool_()),
    ]
)

# Under a budget, a row per module, by its effect on the log-probs.
EFFECTS = pa.schema(
    [
        ("run_id", _TEXT),
        ("module", _TEXT),
        ("module_type", _TEXT),
        ("share", _FLOAT),  # of the mean KL divergence
        ("kl_if_kept_wide", _FLOAT),  # what is left if it and all above it lose no digits
        ("error", _FLOAT),  # its own, relative
    ]
)

SCHEMAS = {
    "runs": RUNS,
    "tensors": TENSORS,
    "culprits": CULPRITS,
    "graph": GRAPH,
    "steps": STEPS,
    "pairs": PAIRS,
    "tokens": TOKENS,
    "effects": EFFECTS,
}
