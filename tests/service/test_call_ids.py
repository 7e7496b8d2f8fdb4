"""The service remembers calls' ids, but neither past their sandbox nor without bound."""

import tracemalloc

import pytest

from isolate.service.api import calls
from isolate.service.core.refusal import Refusal


class Entry:
    id = "sandbox"


def make(table, entry, call_id):
    call = calls.Call(None, table, None, None)
    call.entry = entry
    table.begin(call_id, call)
    table.running.clear()


def test_the_oldest_ids_make_way_and_the_latest_stay():
    table, entry, count = calls.Calls(), Entry(), 2 * calls._MOST_REMEMBERED + 1
    for number in range(count):
        table.note(entry, str(number))
    for number in count - 1, count - calls._MOST_REMEMBERED:
        with pytest.raises(Refusal, match="has been made"):
            make(table, entry, str(number))
    make(table, entry, "0")


def test_ids_go_with_their_sandbox():
    table, entry = calls.Calls(), Entry()
    tracemalloc.start()
    try:
        for number in range(10_000):
            table.note(entry, str(number))
        held = tracemalloc.get_traced_memory()[0]
        del entry
        assert tracemalloc.get_traced_memory()[0] < held / 10
    finally:
        tracemalloc.stop()
