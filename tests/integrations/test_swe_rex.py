"""Each call has an event loop of its own, as in SWE-agent."""

import asyncio

import pytest
from swerex import exceptions
from swerex.runtime import abstract as rex

from isolate import UnsupportedError
from isolate.integrations.swe_rex import IsolateDeployment
from tests.waiting import seconds


@pytest.fixture(scope="module")
def runtime(backend):
    deployment = IsolateDeployment(backend)
    asyncio.run(deployment.start())
    asyncio.run(deployment.runtime.create_session(rex.CreateBashSessionRequest()))
    assert asyncio.run(deployment.is_alive())
    yield deployment.runtime
    sandbox = deployment.sandbox
    asyncio.run(deployment.stop())
    assert not sandbox.alive
    with pytest.raises(exceptions.DeploymentNotStartedError):
        asyncio.run(deployment.is_alive())


def act(runtime, command, **options):
    return asyncio.run(runtime.run_in_session(rex.BashAction(command=command, **options)))


def test_a_session_keeps_its_state_through_every_kind_of_failure(runtime):
    act(runtime, "kept=yes")
    assert act(runtime, "exit 3", check="silent").exit_code == 3
    assert act(runtime, "echo oops >&2; false", check="ignore") == rex.BashObservation(output="oops\n")
    with pytest.raises(exceptions.NonZeroExitCodeError, match=r"^Setup: .*code 1"):
        act(runtime, "false", error_msg="Setup")
    with pytest.raises(exceptions.CommandTimeoutError):
        act(runtime, "sleep 60", timeout=0.2)
    with pytest.raises(exceptions.BashIncorrectSyntaxError):
        act(runtime, "kept=no\nif")
    with pytest.raises(UnsupportedError, match="no terminal"):
        act(runtime, "python3", is_interactive_command=True)
    assert act(runtime, "echo $kept").output == "yes\n"


def test_an_interrupt_ends_the_running_command(runtime):
    async def main():
        command = asyncio.create_task(runtime.run_in_session(rex.BashAction(command="touch began; sleep 60")))
        async with asyncio.timeout(seconds(20)):
            while not await runtime.sandbox.files.exists("began"):
                await asyncio.sleep(0.01)
            await runtime.run_in_session(rex.BashInterruptAction())
            return await command

    assert asyncio.run(main()).exit_code == 130
    assert act(runtime, "echo on").output == "on\n"


def test_sessions_files_and_commands(runtime, tmp_path):
    (tmp_path / "rc").write_text("name=second")
    asyncio.run(runtime.upload(rex.UploadRequest(source_path=str(tmp_path), target_path="tools")))
    second = rex.CreateBashSessionRequest(
        session="2", startup_source=["tools/rc"], startup_timeout=seconds(20)
    )
    asyncio.run(runtime.create_session(second))
    with pytest.raises(exceptions.SessionExistsError):
        asyncio.run(runtime.create_session(second))
    assert [act(runtime, "echo $name", session=name).output for name in ("default", "2")] == [
        "\n",
        "second\n",
    ]
    asyncio.run(runtime.close_session(rex.CloseBashSessionRequest(session="2")))
    with pytest.raises(exceptions.SessionDoesNotExistError):
        act(runtime, "true", session="2")

    asyncio.run(runtime.write_file(rex.WriteFileRequest(path="new/a", content="é")))
    assert (
        asyncio.run(runtime.read_file(rex.ReadFileRequest(path="new/a", encoding="latin-1"))).content == "Ã©"
    )
    command = rex.Command(command="cat a; echo $X >&2; exit 2", shell=True, cwd="new", env={"X": "1"})
    assert asyncio.run(runtime.execute(command)) == rex.CommandResponse(stdout="é", stderr="1\n", exit_code=2)
