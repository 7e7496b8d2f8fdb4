"""The backends that the suite runs on. A new backend joins by adding a line here, and changes no test.

ISOLATE_TEST_BACKENDS picks some by name, separated by commas. A name that is not listed here is handed to
`Sandbox` as it is, which is how a third party's backend joins.
"""

import contextlib
import os

# Each makes what `Sandbox(backend=...)` takes, and holds whatever that needs for as long as it is open.
TARGETS = {
    "process": lambda: contextlib.nullcontext("process"),
    "gvisor": lambda: contextlib.nullcontext("gvisor"),
}
DEFAULT = ("process", "gvisor")


def chosen():
    return [name for name in os.environ.get("ISOLATE_TEST_BACKENDS", "").split(",") if name] or list(DEFAULT)


def prepare(name):
    return TARGETS[name]() if name in TARGETS else contextlib.nullcontext(name)
