import asyncio
import contextlib
import io
import json
import socket
import tarfile
from pathlib import Path

import pytest
from agents.sandbox import Manifest, SandboxPathGrant, SandboxRunConfig, errors
from agents.sandbox.entries import Dir, File
from agents.sandbox.manifest import Environment
from agents.sandbox.snapshot import LocalSnapshotSpec
from agents.sandbox.types import Group, Permissions, User
from agents.sandbox.util.tar_utils import validate_tar_bytes

from examples.openai_agent import tool_results
from isolate import Limits, Mount, PolicyError
from isolate.integrations.openai_agents import IsolateSandboxClient, IsolateSandboxClientOptions
from tests.host import plant

pytestmark = pytest.mark.anyio


@contextlib.asynccontextmanager
async def started(client, **arguments):
    async with await client.create(**arguments) as session:
        yield session


async def resumed(client, session):
    """By way of JSON, as in another process."""
    saved = json.dumps(client.serialize_session_state(session.state))
    return await client.resume(client.deserialize_session_state(json.loads(saved)))


async def output(session, script, **options):
    result = await session.exec(script, **options)
    assert result.ok(), result.stderr
    return result.stdout.decode()


async def test_each_failure_reaches_the_model_and_the_run_goes_on(backend):
    expected = [
        (("exec_command", {"cmd": 7}), "Invalid tool arguments"),
        (("exec_command", {"cmd": "echo \0"}), "NUL"),
        (("exec_command", {"cmd": "true", "shell": "absent"}), "code 127"),
        (("exec_command", {"cmd": "seq 100000"}), "left out: limits.output"),
        (("exec_command", {"cmd": "sleep 600"}), "Timed out after 4 s"),
        (("write_stdin", {"session_id": 1}), "write_stdin failed"),
        (("exec_command", {"cmd": "echo fine"}), "fine"),
    ]
    client = IsolateSandboxClient(backend, limits=Limits(output=10_000, timeout=4))
    results = await tool_results(SandboxRunConfig(client=client), *(call for call, _ in expected))
    for (_, words), text in zip(expected, results, strict=True):
        assert words in text
    assert results[3].endswith("\n100000\n")


async def test_the_run_outlives_its_sandbox(backend, tmp_path, caplog):
    async def destroy_during_the_command():
        while not await session._inner.sandbox.files.exists("running"):
            await asyncio.sleep(0.05)
        await session._inner.sandbox.close()

    calls = ("exec_command", {"cmd": "touch running; sleep 600"}), ("exec_command", {"cmd": "ls"})
    async with started(
        IsolateSandboxClient(backend), snapshot=LocalSnapshotSpec(base_path=tmp_path)
    ) as session:
        run = tool_results(SandboxRunConfig(session=session), *calls)
        (during, after), _ = await asyncio.gather(run, destroy_during_the_command())
        assert "is closed" in during
        assert after.endswith("unsaved files are gone.]\n")
        await session._inner.sandbox.close()
    assert "workspace is not saved" in caplog.text


async def test_commands_and_files(backend):
    manifest = Manifest(root="/srv/app", environment=Environment(value={"NAME": "value"}))
    async with started(
        IsolateSandboxClient(backend, limits=Limits(output=1000)), manifest=manifest
    ) as session:
        assert await output(session, "pwd; echo $NAME; ln -s /etc out") == "/srv/app\nvalue\n"
        await session.write(Path("new/file"), io.BytesIO(b"\xff" * 5000))
        assert (await session.read(Path("new/file"))).read() == b"\xff" * 5000
        await session.apply_patch({"type": "create_file", "path": "patched", "diff": "+line\n"})
        assert await output(session, "cat patched") == "line"
        for error, failing in [
            (errors.ExecTimeoutError, session.exec("sleep 600", timeout=0.2)),
            (errors.ExecTransportError, session.exec("seq 100000")),
            (errors.ExecTransportError, session.exec("true", user="root")),
            (errors.WorkspaceReadNotFoundError, session.read(Path("absent"))),
            (errors.WorkspaceArchiveReadError, session.read(Path("new"))),
            (errors.WorkspaceArchiveWriteError, session.write(Path("new"), io.BytesIO())),
            (errors.WorkspaceWriteTypeError, session.write(Path("text"), io.StringIO("text"))),
            (errors.WorkspaceArchiveWriteError, session.hydrate_workspace(io.BytesIO(b"no tar" * 500))),
            (errors.InvalidManifestPathError, session.read(Path("out/passwd"))),
        ]:
            with pytest.raises(error):
                await failing
    assert not await session.running()
    with pytest.raises(errors.ExecTransportError, match="closed"):
        await session.exec("true")


async def test_terminals(backend):
    async with started(IsolateSandboxClient(backend)) as session:
        asking = await session.pty_exec_start(
            'test -t 0 && read x; echo "got $x"; exit 3', tty=True, yield_time_s=0
        )
        assert asking.exit_code is None
        answered = await session.pty_write_stdin(session_id=asking.process_id, chars="é\n", yield_time_s=30)
        assert (answered.process_id, answered.exit_code) == (None, 3)
        assert "got é" in answered.output.decode()
        with pytest.raises(errors.PtySessionNotFoundError):
            await session.pty_write_stdin(session_id=asking.process_id, chars="")

        sleeping = await session.pty_exec_start("sleep", "600", shell=False, tty=True, yield_time_s=0)
        interrupted = await session.pty_write_stdin(
            session_id=sleeping.process_id, chars="\x03", yield_time_s=30
        )
        assert interrupted.exit_code == 130

        piped = await session.pty_exec_start("cat; sleep 601", yield_time_s=0)
        with pytest.raises(RuntimeError, match=r"^stdin is not available for this process$"):
            await session.pty_write_stdin(session_id=piped.process_id, chars="x")
        launcher = await session.pty_exec_start("sleep 602 & echo left", yield_time_s=30)
        assert (launcher.output, launcher.exit_code) == (b"left\n", 0)
        await output(session, "until [ $(pgrep -cx sleep) = 2 ]; do :; done", timeout=30)
        await session.pty_terminate_all()
        assert (await session.exec("pgrep -cx sleep")).stdout == b"0\n"


async def test_an_exposed_port(backend):
    serve = "import socket; s = socket.create_server(('', 8000)); open('up', 'w'); s.accept()[0].send(b'hi')"
    options = IsolateSandboxClientOptions(exposed_ports=(8000,))
    async with started(IsolateSandboxClient(backend), options=options) as session:
        await output(session, f'python -c "{serve}" & until [ -e up ]; do sleep 0.1; done')
        endpoint = await session.resolve_exposed_port(8000)
        with socket.create_connection((endpoint.host, endpoint.port), timeout=30) as connection:
            assert connection.recv(2) == b"hi"
        assert await session.resolve_exposed_port(8000) == endpoint
        with pytest.raises(errors.ExposedPortUnavailableError):
            await session.resolve_exposed_port(8001)


async def test_the_workspace_persists(backend, tmp_path):
    entries = {"kept": File(content=b"first"), "passing[1]": File(content=b"first", ephemeral=True)}
    arguments = {"manifest": Manifest(entries=entries), "snapshot": LocalSnapshotSpec(base_path=tmp_path)}
    async with started(IsolateSandboxClient(backend), **arguments) as first:
        await output(
            first, "echo second | tee kept passing*; ln kept hard; ln -s /bin/sh soft; touch /tmp/lost"
        )
        with await first.persist_workspace() as archive:
            validate_tar_bytes(content := archive.read())
        with tarfile.open(fileobj=io.BytesIO(content)) as tar:
            assert sorted(tar.getnames()) == [".", "./hard", "./kept", "./soft"]
    async with await resumed(IsolateSandboxClient(backend), first) as second:
        script = "test -x kept && test ! -e /tmp/lost && readlink soft && cat kept hard passing*"
        assert await output(second, script) == "/bin/sh\nsecond\nsecond\nfirst"


async def test_a_session_that_was_left_open_is_resumed_in_place(backend):
    client = IsolateSandboxClient(backend)
    async with started(client) as first:
        await output(first, "echo live > /tmp/mark")
        async with await resumed(client, first) as second:
            assert await output(second, "cat /tmp/mark") == "live\n"
        assert not await first.running()


@pytest.mark.parametrize("target", ["/workspace", "/workspace/deep/host"])
async def test_a_restore_leaves_the_hosts_files_alone(backend, tmp_path, target):
    shared = plant(tmp_path / "shared", {"file": "first"})
    client = IsolateSandboxClient(backend, mounts=[Mount(shared, target, "rw")])
    async with started(client, snapshot=LocalSnapshotSpec(base_path=tmp_path / "snapshots")) as first:
        assert await output(first, f"cat {target}/file") == "first"
    (shared / "file").write_text("second")
    (shared / "later").write_text("third")
    async with await resumed(client, first) as second:
        assert await output(second, f"cat {target}/*") == "secondthird"
    assert [path.read_text() for path in sorted(shared.iterdir())] == ["second", "third"]


async def test_accounts(backend, tmp_path):
    team = Group(name="team", users=[User(name="ann")])
    entries = {"shared": Dir(group=team, permissions=Permissions(owner=7, group=7))}
    manifest = Manifest(users=[User(name="sandbox")], groups=[team], entries=entries)
    client = IsolateSandboxClient(backend, allow_root=True)
    async with started(client, manifest=manifest, snapshot=LocalSnapshotSpec(base_path=tmp_path)) as first:
        await first.write(Path("shared/note"), io.BytesIO(), user="ann")
    async with await resumed(client, first) as second:
        assert await output(second, "stat -c %U shared/note; whoami", user="ann") == "ann\nann\n"

    refused = await IsolateSandboxClient(backend).create(manifest=manifest)
    with pytest.raises(errors.ExecTransportError, match="allow_root"):
        await refused.start()


async def test_a_path_grant_is_a_mount(backend, tmp_path):
    source = plant(tmp_path / "data", {"file": "text"})
    grant = SandboxPathGrant(path="/data", host_path=str(source), read_only=True)
    client = IsolateSandboxClient(backend)
    async with started(client, manifest=Manifest(extra_path_grants=(grant,))) as session:
        assert (await session.read(Path("/data/file"))).read() == b"text"
        assert not (await session.exec("touch /data/new")).ok()
    with pytest.raises(ValueError, match="trusted manifest"):
        await resumed(client, session)


async def test_settings_that_conflict():
    client = IsolateSandboxClient(workdir="/one")
    assert (await client.create()).state.manifest.root == "/one"
    with pytest.raises(PolicyError, match="Set one"):
        await client.create(manifest=Manifest(root="/another"))
    with pytest.raises(PolicyError, match="options"):
        await client.create(options={"image": "python"})
