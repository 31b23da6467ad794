"""Weights that the two sides store in other forms, such as `g` and `1 + g`, or a matrix and its weight norm.

Their gradients rightly differ. Where the forward passes agree, the candidate's only has to be a true one.
"""

from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase

from ...judge.combine import Judged
from ...judge.gaps import gap
from ...judge.policy import is_exempt
from ...wording import some_names
from ...worker.protocol import probes, trace
from ...worker.protocol.keys import CallId, is_within, module_of
from ..explain.names import named_call
from ..findings import Findings
from ..step import Step


def check_other_forms(step: Step) -> Iterator[Findings]:
    """For the candidate's weights whose gradients were not compared, if they stand for the reference's."""
    pairs, calls = step.bench.correspondence, step.layers.calls
    has_own = bool(_lone_weights(step)[1])
    trained = [
        name
        for name in step.candidate.description.trained
        if (has_own or name in pairs.kept) and not (pairs.compares_all_of([name]) or name in _by_value(step))
    ]
    if step.job.derivatives == "none" or not (step.job.backward and trained):
        return
    of_each_kind: dict[object, CallId] = {}
    for call in (CallId(module_of(name), 0) for name in trained):
        if call in calls and not _may_be_false(step, call):
            inner = [record for each, record in calls.items() if call in (each, record.parent)]
            of_each_kind.setdefault(tuple((each.kind, frozenset(each.ops)) for each in inner), call)
    answers = {call: _has_true_gradients(step, call) for call in of_each_kind.values()}
    details = (
        f"The gradients of {named_call(calls, call)} disagree with finite differences, and its weights pair "
        "with none of the reference's. If that is meant, name it in derivatives_exempt."
        for call, answer in answers.items()
        if answer is False
    )
    how = "was not checked" if None in answers.values() else "was held against finite differences"
    note = f"The gradient of {some_names(trained)} has no partner, and {how}."
    yield Findings([gap("backward", "unpaired", detail) for detail in details], notes=[note])


def without_other_forms(step: Step, judged: list[Judged]) -> list[Judged]:
    """A new weight norm's direction equals the plain weight, and pairs with it, but has another gradient."""
    lone = [set(map(module_of, names)) for names in _lone_weights(step)]
    partners = {name: own for own, name in step.bench.correspondence.partners.names.items()}
    partners.update(step.by_value.weight_partners if step.by_value else {})

    def is_beside_a_lone_weight(name: str) -> bool:
        return module_of(name) in lone[0] or module_of(partners.get(name, name)) in lone[1]

    weights = {item: _weight_of(item) for item in judged if item.is_fault}
    suspects = {name for name in weights.values() if name and is_beside_a_lone_weight(name)}
    right = {name for name in suspects if _has_true_gradients(step, CallId(module_of(name), 0))}
    return [item for item in judged if weights.get(item) not in right]


def _may_be_false(step: Step, call: CallId) -> bool:
    """Whether the user has exempted the module, or a custom function that runs in it."""
    exempted = (item.owner for item in step.judged if item.role == "derivative" and item.exempt)
    return (
        is_exempt(step.job.tolerance, call)
        or any(fnmatchcase(call.module, pattern) for pattern in step.job.derivatives_exempt)
        or any(is_within(each.module, call.module) for each in exempted)
    )


def _weight_of(item: Judged) -> str | None:
    tensor = item.key.differentiated
    if item.phase != "backward" or tensor.role not in ("parameter", "param_grad"):
        return None
    return tensor.name if item.key.is_result else f"{tensor.module}.{tensor.name}".lstrip(".")


def _by_value(step: Step) -> Collection[str]:
    return step.by_value.weights if step.by_value else ()


def _lone_weights(step: Step) -> tuple[set[str], set[str]]:
    """The parameters that only the candidate has, and those that only the reference has."""
    lone: tuple[set[str], set[str]] = set(), set()
    for side, loaded in enumerate((step.candidate.summary.loaded, step.reference_loaded)):
        for each in (each for each in loaded.unmatched if each.is_parameter):
            lone[side if each.here else 1 - side].add(each.name)
    paired = {*step.bench.correspondence.kept, *_by_value(step)}
    return lone[0] - paired, lone[1] - paired


def _has_true_gradients(step: Step, call: CallId) -> bool | None:
    """None if finite differences cannot be taken."""
    side = step.insides.widened or step.candidate
    checks = side.ask(probes.DERIVATIVES_OF_CALL.of(step.candidate.recording(trace.LAYERS), call))
    answers = {check.found.answer for check in checks or ()}
    return False if "wrong" in answers else None if not answers or "unchecked" in answers else True
