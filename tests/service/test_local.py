"""The local service, and the commands that use it from a shell."""

import json
import os
import signal
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from isolate import Client, Mount, PolicyError
from isolate.service import local
from tests.cli.command import ISOLATE, isolate
from tests.cli.test_terminal import read_until, terminal  # noqa: F401
from tests.waiting import eventually, seconds

from .test_server import is_running


def pid_at(address):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        return struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    """Its path is longer than a socket's address may be."""
    path = tmp_path_factory.mktemp("local") / ("c" * 100)
    with mock.patch.dict(os.environ, ISOLATE_CACHE=str(path), _ISOLATE_LINGER=str(seconds(1))):
        os.environ.pop("ISOLATE_URL", None)
        yield path
        if local.is_listening(address := local.address_in(local.directory())):
            os.kill(pid := pid_at(address), signal.SIGTERM)
            assert eventually(lambda: not is_running(pid))


def says(*arguments, **options):
    done = isolate(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def test_it_starts_once_and_leaves_when_nothing_runs(cache):
    with ThreadPoolExecutor(4) as threads:
        (pid,) = set(threads.map(lambda _: pid_at(local.ensure_local()), range(4)))
    assert (local.directory() / local.SOCKET).stat().st_mode & 0o777 == 0o600
    with Client() as client:
        with pytest.raises(PolicyError, match="where isolate keeps"):
            client.sandbox(mounts=[Mount(local.directory(), "/service")])
        sandbox = client.sandbox("kept")
        sandbox.files.write_text("f", "kept")
        sandbox.pause()
        assert eventually(lambda: not is_running(pid))
        assert sandbox.files.read_text("f") == "kept"
        sandbox.destroy()


@pytest.fixture(scope="module")
def chat(cache):
    id = says(
        "create", "chat", "--env", "A=1", "--memory", "256MiB", "--idle", "1h", "--label", "by=a\x1b[2J"
    )
    yield id.strip()
    missing = isolate("rm", "nothing", "chat")
    assert (missing.returncode, b"'nothing'" in missing.stderr) == (125, True)
    with Client() as client:
        assert not client.list()


def test_create_and_ps(chat):
    clash = isolate("create", "chat", "--env", "A=2", "--memory", "256MiB")
    assert (clash.returncode, b"other arguments: env." in clash.stderr) == (2, True)
    _, row = says("ps").splitlines()
    assert (row.split()[:2], row.split()[3], row.split()[-1]) == (["chat", chat], "running", r"by=a\x1b[2J")
    assert [(record["id"], record["idle"]) for record in json.loads(says("ps", "--json"))] == [(chat, 3600)]


def test_run_in_shares_the_interpreter_with_other_clients(chat):
    with Client() as client:
        client.get("chat").run("x = 6")
    assert (
        says(
            "run", "--in", "chat", "-c", "import sys; print(x * int(input()), sys.argv[1])", "a", input=b"7\n"
        )
        == "42 a\n"
    )
    failed = isolate("run", "--in", chat, "-c", "1 / 0")
    assert (failed.returncode, b"ZeroDivisionError" in failed.stderr) == (1, True)
    ignored = isolate("run", "--in", "chat", "--allow", "example.com", "-c", "1")
    assert (ignored.returncode, b"Give --allow to `isolate create`" in ignored.stderr) == (2, True)


def test_exec_in_passes_bytes_and_the_exit_code(chat):
    data = bytes(range(256)) * 4096
    done = isolate("exec", "--in", "chat", "sh", "-c", "cat; echo $A >&2; exit 3", input=data)
    assert (done.returncode, done.stdout == data, done.stderr) == (3, True, b"1\n")
    assert isolate("exec", "--in", "chat", "--timeout", "0.1", "sleep", "300").returncode == 124


def test_cp_copies_both_ways(chat, tmp_path):
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree" / "a:b").write_text("text")
    says("cp", tmp_path / "tree", "chat:tree")
    says("cp", "chat:tree/a:b", tmp_path)
    assert (tmp_path / "a:b").read_text() == "text"
    missing = isolate("cp", "chat:nothing", tmp_path)
    assert missing.stderr.startswith(b"isolate: ")
    assert (missing.returncode, b"No such file" in missing.stderr, b"Traceback" in missing.stderr) == (
        1,
        True,
        False,
    )


def test_attach_opens_a_shell_and_leaves_the_sandbox_running(chat, terminal):  # noqa: F811
    ours, theirs = terminal
    argv = ["setsid", "--ctty", *ISOLATE, "attach", "chat"]
    with subprocess.Popen(argv, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            read_until(ours, b"$ ")
            os.write(ours, b"test -t 0 && echo $((6 * 7)) | tee seen; exit 9\r")
            read_until(ours, b"42")
            assert process.wait(seconds(30)) == 9
        finally:
            process.kill()
    with Client() as client, client.get("chat") as sandbox:
        assert (sandbox.files.read_text("seen"), sandbox.processes()) == ("42\n", [])
