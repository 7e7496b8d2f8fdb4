"""Pydantic AI's own checks of a workspace backend. One asks to remove `/`, so nothing is mounted."""

import contextlib

import pytest
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from isolate.integrations.pydantic_ai import IsolateWorkspace
from tests import conftest
from tests.conformance import targets

# Our `backend` fixture by another name, since the suite takes that one for the workspace.
wall = pytest.fixture(conftest.backend.__wrapped__, scope="module", params=targets.chosen(), name="wall")


@pytest.fixture(scope="module")
async def workspace(wall):
    async with IsolateWorkspace(wall) as shared:
        yield shared


class TestWorkspace(WorkspaceBackendSuite):
    @pytest.fixture
    def backend(self, workspace):
        return workspace

    @pytest.fixture
    async def fresh_backend(self, wall):
        def make():
            stack.push_async_exit(made := IsolateWorkspace(wall))
            return made

        async with contextlib.AsyncExitStack() as stack:
            yield make

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: IsolateWorkspace(ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        return IsolateWorkspace.destroy
