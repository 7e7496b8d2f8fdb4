import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tools.fuzz.targets import TARGETS

pieces = st.binary(max_size=3) | st.sampled_from(
    [b"..", b"/", b"\0", b"\xff\xff", b"-", b"9" * 30, b":", b"*"]
)
edits = st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 3), pieces), max_size=3)


@pytest.mark.parametrize("name", TARGETS)
@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(edits=edits)
def test_a_damaged_input_is_refused_or_parsed_soundly(name, edits):
    check, seeds = TARGETS[name]
    for data in seeds:
        for place, removed, added in edits:
            at = place % (len(data) + 1)
            data = data[:at] + added + data[at + removed :]
        check(data)
