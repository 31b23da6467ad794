import pytest

from parity_runner.judge.precision import precision_of
from parity_runner.worker.protocol.keys import CallId
from parity_runner.worker.protocol.records import CallRecord
from parity_runner.worker.protocol.schema import Setup

CALL = CallId("layer", 0)


@pytest.mark.parametrize(
    ("asked", "used", "judged_in"),
    [
        ("bfloat16", "float16", "float16"),
        ("float16", "bfloat16", "float32"),
        ("bfloat16", "float32", "float32"),
    ],
)
def test_autocast_allows_a_call_its_own_dtype_if_that_has_the_digits_asked_for(asked, used, judged_in):
    setup, call = Setup(autocast=asked), CallRecord(CALL, dtypes=["float32", used])
    assert precision_of(setup, call, "forward", True).dtype == judged_in
