"""Which checks a step gets, and in which order. Each is a function in `checks/` that yields its findings."""

from collections.abc import Callable, Iterable, Sequence

from .checks import (
    budget,
    completeness,
    default_kernels,
    departures,
    derivatives,
    dropouts,
    dropped_branches,
    end_to_end,
    follow_up,
    formulas,
    generation,
    kernel_checks,
    layers,
    one_sided,
    other_forms,
    outside_backend,
    overflows,
    parts_alone,
    ports,
    ranks,
    strays,
    updates,
    weights,
    whole_program,
    wiped_out,
)
from .findings import Findings
from .step import Step

Check = Callable[[Step], Iterable[Findings] | None]  # a check with no findings returns None
Condition = Callable[[Step], bool]


def was_replayed(step: Step) -> bool:
    """The candidate ran through, and so did the replay that judges its layers."""
    return not (step.crash or step.layers.failure)


def ran(step: Step) -> bool:
    """Neither side has raised so far."""
    return not (step.crash or step.result.crash or step.result.error)


def is_faultless(step: Step) -> bool:
    return step.may_pass


def is_shown(step: Step) -> bool:
    """Whether this step's faults are explained. They are not once an earlier step has failed."""
    return step.result.culprits.are_examined


# A check runs if all of its conditions hold when its turn comes.
PLAN: Sequence[tuple[Check, Sequence[Condition]]] = (
    # Each layer, on the inputs that the candidate gave it
    (layers.judge_layers, []),
    (derivatives.check_derivatives, []),
    (parts_alone.check_parts_alone, [was_replayed]),
    (outside_backend.name_changed_weights, []),
    (ports.check_foreign_port, []),
    (ranks.name_ranks, []),
    (layers.name_culprits, []),
    (ranks.check_ranks_together, [was_replayed]),
    (generation.check_decoding, [was_replayed]),
    (dropped_branches.check_dropped_branches, [was_replayed]),
    (overflows.list_overflows, [was_replayed]),
    # The user's own program, with nothing attached
    (whole_program.check_whole_program, [was_replayed]),
    (strays.check_unobserved_runs, [was_replayed, is_faultless]),
    (completeness.check_completeness, [was_replayed]),
    (outside_backend.check_declined, [was_replayed]),
    (layers.mark_variation, []),
    # Are the two models the same function?
    (formulas.check_formulas, []),
    (weights.check_weights, []),
    (dropouts.check_draws, [ran]),
    (ranks.check_dropout_on_ranks, [ran, is_faultless]),
    (one_sided.check_untracked_statistics, [ran]),
    (one_sided.check_renamed_statistics, [ran, is_faultless]),
    (weights.check_idle_weights, [ran]),
    (other_forms.check_other_forms, [ran, is_faultless]),
    # Faults that no difference between the sides shows
    (layers.report_crash, []),
    (kernel_checks.check_kernel, [ran, is_faultless]),
    (end_to_end.measure_end_to_end, [ran]),
    (default_kernels.check_default_kernels, [ran, is_faultless]),
    (wiped_out.check_inherited_errors, [ran, is_faultless]),
    (layers.check_reference, []),
    (budget.check_budget, []),
    (budget.name_unexcused, []),
    # What the user would ask next
    (one_sided.list_one_sided, []),
    (departures.ask_who_departs, [is_shown]),
    (follow_up.try_eager_mode, [is_shown]),
    (weights.explain_by_weights, [is_shown]),
    (ports.explain_by_pairs, [is_shown]),
    (ranks.explain_by_layouts, [is_shown]),
    (generation.name_spot, [is_shown]),
    (follow_up.add_notes, [is_shown]),
    # Training
    (ranks.check_clipping_on_ranks, [ran, is_faultless]),
    (updates.check_update, [ran]),
    (ranks.check_copies_after_update, [ran]),
    (end_to_end.measure_drift, [ran]),
)


def run_plan(step: Step) -> None:
    if step.is_bad_input:
        step.result.is_refused = step.crash is not None and step.crash.cause == "raised"
        return
    for check, conditions in PLAN:
        if all(holds(step) for holds in conditions):
            for found in check(step) or ():
                step.take(found)
