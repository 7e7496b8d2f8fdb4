"""A plugin that runs the conformance suite through `Client`: `pytest -p tests.conformance.through_client`.

Each test's `Sandbox` and `AsyncSandbox` then belong to a service. That is the real one, under uvicorn on a
Unix socket, but in a thread of this process, so that it sees the variables and faults that a test sets up.
"""

import asyncio
import contextlib
import os
import socket
import tempfile
import threading
import weakref
from pathlib import Path
from unittest import mock

import pytest
import uvicorn

import isolate
from isolate.service import local
from isolate.service.client import AsyncClient, Client, RemoteSandbox
from isolate.service.core.callers import LOCAL
from isolate.service.core.service import Service
from isolate.service.core.store import Store
from isolate.service.server.app import App
from isolate.service.server.config import Config
from isolate.service.server.connections import protocol_with

# Why some tests make sense only with the sandbox in the caller's process, and the starts of their ids.
IN_PROCESS_ONLY = {
    "a client has no id or workdir for a sandbox that has not started": (
        "lifetime.py::test_a_failed_start_leaves_nothing",
        "as_built.py::test_an_image_that_names_nothing",
    ),
    "it counts the caller's descriptors, and a client keeps its connections": (
        "lifetime.py::test_close_ends_calls_under_way",
    ),
    "it looks into the session": (
        "limits.py::test_a_limit_that_was_set_and_is_only_watched",
        "changes.py::test_a_mark_copies_only",
    ),
    "one turn of the loop does not get a client's request to the guest": (
        "file_workers.py::test_a_small_write_is_not_killed_halfway",
    ),
    "the caller's line is this plugin's": ("caller.py::test_a_warning_points_at_the_callers_line",),
    "plain variables past 4 MiB travel as other data does, under its limit": (
        "limits.py::test_input_past_a_limit_is_refused",
    ),
}
# These act between making a handle and its start, so they get one that is not yet open, as an async one is.
STARTING_LATER = (
    "test_other_names_and_files_made_before_the_start",
    "_swapped_for_a_link_is_refused",
    "test_a_module_that_fails_is_named",
)


def pytest_collection_modifyitems(items):
    for item in items:
        name = item.nodeid.removeprefix("tests/conformance/test_")
        for reason, starts in IN_PROCESS_ONLY.items():
            if name.startswith(starts):
                item.add_marker(pytest.mark.skip(f"not through a client: {reason}"))


@contextlib.contextmanager
def _service(folder):
    bounds, service = Config().bounds, Service(Store(folder))
    app = App(service, LOCAL, hosts=None, bounds=bounds)
    options = {"http": protocol_with(bounds), "lifespan": "off", "log_config": None, "timeout_keep_alive": 75}
    server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=5, **options))

    async def serve():
        async with service.running():
            await server.serve([listener])

    with socket.create_server(str(folder / "socket"), family=socket.AF_UNIX) as listener:
        thread = threading.Thread(target=asyncio.run, args=[serve()], name="service")
        thread.start()
        try:
            with mock.patch.object(local, "ensure_local", return_value=str(folder / "socket")):
                yield service
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="session", autouse=True)
def _through_a_client(request):
    from tests import conftest

    def maker(client):
        def make(backend=None, **arguments):
            if any(name in os.environ["PYTEST_CURRENT_TEST"] for name in STARTING_LATER):
                return RemoteSandbox(client._sandbox(None, None, None, {"backend": backend, **arguments}))
            sandbox = client.sandbox(backend=backend, **arguments)
            # Tests ask the plan what the backend declares, and where it keeps temporary files.
            sandbox._core.plan = _Plan(service, sandbox)
            return sandbox

        return make

    with contextlib.ExitStack() as stack:
        service = stack.enter_context(_service(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        client, async_client = stack.enter_context(Client()), AsyncClient()
        stack.callback(lambda: asyncio.run(async_client.close()))
        makers = {"Sandbox": maker(client), "AsyncSandbox": maker(async_client)}
        for module in {conftest, *(item.module for item in request.session.items)}:
            for name in makers.keys() & vars(module).keys():
                stack.enter_context(mock.patch.object(module, name, makers[name]))
        stack.enter_context(mock.patch.object(conftest, "_declared", _declared))
        yield


def _declared(backend):
    return {
        difference.name: difference.text for difference in isolate.Sandbox(backend)._core.plan.differences
    }


class _Plan:
    def __init__(self, service, sandbox):
        self._service, self._remote = service, weakref.proxy(sandbox._core)

    def __getattr__(self, name):
        return getattr(self._service.by_id(self._remote.record["id"])._sandbox._core.plan, name)
