import asyncio

import pytest
from pydantic_ai import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import (
    Workspace,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from examples.pydantic_agent import agent
from isolate import Limits, PolicyError
from isolate.integrations.pydantic_ai import IsolateWorkspace

pytestmark = pytest.mark.anyio


async def test_each_failure_reaches_the_model_and_the_run_goes_on(backend):
    expected = [
        ({"command": ["ls"]}, "valid string"),
        ({"command": "true", "timeout": -1}, "positive"),
        ({"command": "seq 100000"}, "limits.output"),
        ({"command": "sleep 600", "timeout": 0.2}, "Timed out"),
        ({"command": "echo fine"}, "fine"),
        ({"command": "true"}, "destroyed"),
    ]
    heard = []

    async def scripted(messages, info):
        heard.append(str(messages[-1].parts[0].content))
        if len(heard) == len(expected):
            await workspace.destroy()
        if len(heard) > len(expected):
            return ModelResponse([TextPart("Done.")])
        return ModelResponse([ToolCallPart("shell", expected[len(heard) - 1][0])])

    async with IsolateWorkspace(backend, limits=Limits(output=10_000)) as workspace:
        assert (await agent.run("Go.", model=FunctionModel(scripted), workspace=workspace)).output == "Done."
    for (_, words), text in zip(expected, heard[1:], strict=True):
        assert words in text


async def test_a_flood_keeps_its_head_and_the_policys_timeout_holds(backend):
    async with IsolateWorkspace(backend, limits=Limits(output=8, timeout=0.2)) as workspace:
        with pytest.raises(WorkspaceOutputLimitError) as flood:
            await workspace.run(["echo", "0123456789"], timeout=60)
        assert (flood.value.limit, flood.value.stdout) == (8, "0123")
        with pytest.raises(WorkspaceTimeoutError):
            await workspace.run(["sleep", "600"])


async def test_removing_and_moving(backend):
    async with IsolateWorkspace(backend, workdir="/tmp/outer/inner") as inner:
        workspace = Workspace(inner)
        await workspace.run("ln -s /tmp /tmp/link; echo kept > file; chmod +x file", shell=True)
        with pytest.raises(ValueError, match="working directory"):
            await workspace.remove("/tmp/link/outer")
        await inner.remove("/tmp/link/")
        assert not await workspace.exists("/tmp/link")

        with pytest.raises(OSError, match=r"Read-only|Permission denied"):
            await workspace.move("file", "/usr/file")
        await workspace.move("file", "moved")
        assert (await workspace.run("test -x moved && cat moved", shell=True)).stdout == "kept\n"


async def test_a_cancelled_start_keeps_the_ref(backend):
    async with IsolateWorkspace(backend) as workspace:
        first = asyncio.create_task(workspace.working_dir())
        await asyncio.sleep(0)
        first.cancel()
        with pytest.raises(asyncio.CancelledError):
            await first
        assert await IsolateWorkspace(ref=workspace.ref).working_dir() == "/workspace"


async def test_bad_settings_and_refs():
    with pytest.raises(PolicyError, match="limits"):
        IsolateWorkspace(limit=None)
    stranger = WorkspaceRef(provider="isolate", id="unknown")
    with pytest.raises(ValueError, match="alone"):
        IsolateWorkspace("gvisor", ref=stranger)
    with pytest.raises(WorkspaceUnavailableError, match="another process"):
        await IsolateWorkspace(ref=stranger).working_dir()
