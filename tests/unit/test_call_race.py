"""The reactor's thread reads a call's last frames while the caller's looks on."""

import time

from isolate import Sandbox
from isolate.session.calls.call import Call
from tests.backends import require
from tests.waiting import eventually


def test_a_call_that_is_seen_to_be_over_has_its_outcome(monkeypatch):
    def slowly(call):
        time.sleep(0.2)
        on_change(call)

    require("process")
    on_change = Call._on_change
    with Sandbox("process") as sandbox:
        monkeypatch.setattr(Call, "_on_change", slowly)
        # While the reactor dwells on the start, the outcome and the close arrive together.
        process = sandbox.spawn(["true"])
        assert eventually(lambda: process.poll() == 0)
