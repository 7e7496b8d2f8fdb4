"""One `isolate serve` for the tests of E2B's SDKs, whose variables point nowhere else."""

import contextlib
import os
import sys
from unittest import mock

import pytest

from tests.backends import require
from tests.service.serving import TOKEN, serving
from tests.support import built, servers

OTHER_TOKEN = "e2b_" + "7b" * 24
IMAGE = "localhost/tiny:1"

_CONFIG = f"""
[policies.base]
allow_root = true
images = ["{IMAGE}"]
limits = {{ memory = "512MiB", disk = "64MiB" }}
network.allow = ["a.test:PORT", "b.test:PORT"]
network.hosts = {{ "a.test" = "127.0.0.1", "b.test" = "127.0.0.1" }}

[policies.deep]
backend = "gvisor"

[tokens.other]
from_env = "OTHER_TOKEN"
sandboxes = 1
"""


@contextlib.contextmanager
def pointed_at(server):
    variables = {"E2B_API_URL": server.url, "E2B_SANDBOX_URL": server.url, "E2B_API_KEY": TOKEN}
    with mock.patch.dict(os.environ, variables, E2B_DOMAIN="localhost", NO_PROXY="*", no_proxy="*"):
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """`code-interpreter-v1` is as it comes. `base` may reach `server.outside`, under two names."""
    require("process")
    folder = tmp_path_factory.mktemp("e2b")
    with contextlib.ExitStack() as stack:
        stack.enter_context(built.cache(folder / "cache", stack.enter_context(pytest.MonkeyPatch.context())))
        outside = stack.enter_context(servers.serving("a.test"))
        config = _CONFIG.replace("PORT", str(outside.port))
        server = stack.enter_context(serving(folder, config, env={"OTHER_TOKEN": OTHER_TOKEN}))
        server.outside = outside
        yield stack.enter_context(pointed_at(server))


def fetch(url):
    """A command that prints what is at `url`."""
    code = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1], timeout=30).read().decode())"
    return f"{sys.executable} -c '{code}' {url}"
