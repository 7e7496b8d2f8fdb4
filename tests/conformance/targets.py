"""The backends that the suite runs on. A new backend joins by adding a line here, and changes no test.

ISOLATE_TEST_BACKENDS picks some by name, separated by commas. A name that is not listed here is handed to
`Sandbox` as it is, which is how a third party's backend joins.
"""

import contextlib
import os
import sys
from unittest import mock

import pytest

from isolate.backends import Container, Firecracker
from isolate.backends.landlock.places import closed_to_others
from isolate.host.paths import cache_directory
from tests.backends.copying import Copying
from tests.support import engines
from tests.waiting import seconds


def landlock():
    if os.geteuid() == 0 and any(closed_to_others(prefix) for prefix in (sys.prefix, sys.base_prefix)):
        pytest.skip("landlock refuses a root caller whose Python is closed to other users")
    return contextlib.nullcontext("landlock")


@contextlib.contextmanager
def container(kind):
    if os.geteuid() == 0:
        pytest.skip("a rootless engine is an ordinary user's, and cannot read root's files")
    with engines.running(kind) as engine:
        yield Container(engine=engine.url)


@contextlib.contextmanager
def firecracker():
    # Its kernel and disks are in the cache, so tests that would take an empty one of their own must not.
    with mock.patch.dict(os.environ, ISOLATE_CACHE=str(cache_directory())):
        yield Firecracker(boot_timeout=seconds(30))


# Each makes what `Sandbox(backend=...)` takes, and holds whatever that needs for as long as it is open.
TARGETS = {
    "landlock": landlock,
    "process": lambda: contextlib.nullcontext("process"),
    "podman": lambda: container("podman"),
    "docker": lambda: container("docker"),
    "gvisor": lambda: contextlib.nullcontext("gvisor"),
    "firecracker": firecracker,
    "copying": lambda: contextlib.nullcontext(Copying()),
}
DEFAULT = ("landlock", "process", "gvisor", *(engines.KINDS if os.geteuid() else ()))


def chosen():
    return [name for name in os.environ.get("ISOLATE_TEST_BACKENDS", "").split(",") if name] or list(DEFAULT)


def prepare(name):
    return TARGETS[name]() if name in TARGETS else contextlib.nullcontext(name)
