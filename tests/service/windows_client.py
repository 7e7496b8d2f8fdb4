"""What tests/test_windows.py has Python for Windows do, against a server on Linux. It names each part."""

import asyncio
import datetime
import io
import os
import sys
import time
import urllib.request
import warnings
from pathlib import Path
from unittest import TestCase, mock

from isolate import AsyncClient, BackendUnavailableError, Client

raises = TestCase().assertRaisesRegex


def calls(client, sb):
    heard = []
    result = sb.run("print(input()); here()", input=io.StringIO("Zürich\n"), on_stdout=heard.append)
    assert (result.value, "".join(heard)) == ("win32", "Zürich\n")
    sb.run("", variables={"day": datetime.date(2030, 1, 2)}).check()
    assert client.get("a").get("{day}") == {datetime.date(2030, 1, 2)}
    assert ([each.name for each in client.list()], sb.policy.workdir) == (["a"], "/workspace")
    with mock.patch.dict(os.environ, ISOLATE_URL=""), raises(BackendUnavailableError, "needs Linux"):
        Client().list()


def files(client, sb):
    Path("tree/é").mkdir(parents=True)
    Path("tree/é/a.txt").write_bytes(content := b"one\r\ntwo\n\x1a")
    sb.files.upload("tree")
    assert sb.files.read_bytes(Path("tree", "é", "a.txt")) == content
    with raises(FileNotFoundError, "/workspace/absent"):
        sb.files.read_text("absent")
    sb.shell(r"cd tree; touch NUL 'a:b' '..\escaped' Same same; ln -s .. up").check()
    sb.snapshot("saved")
    with client.sandbox(restore="saved") as restored, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        restored.files.download("tree", "back")
        restored.files.download("tree/é/a.txt", "back\\")
    assert str(warned[0].message).endswith(r"..\escaped, NUL, a:b, same, up"), warned[0].message
    assert sorted(os.listdir("back")) == ["Same", "a.txt", "é"]
    assert sorted(os.listdir()) == ["back", "saved", "server", "tree"]
    assert Path("back/é/a.txt").read_bytes() == content


def processes(client, sb):
    with sb.spawn(["sh"], pty=True, rows=11, columns=77) as shell:
        shell.stdin.write("stty size; exit 3\n")
        assert (b"11 77" in shell.stdout.read(), shell.wait()) == (True, 3)
    with sb.spawn(["python3", "-m", "http.server", "8000"]), sb.forward(8000) as forward:
        while not sb.run("import socket; socket.create_connection(('127.0.0.1', 8000)).close()").ok:
            time.sleep(0.1)
        with urllib.request.urlopen(f"{forward.url}/tree/") as reply:
            assert b"Same" in reply.read()


async def in_a_loop():
    async with AsyncClient() as client, client.sandbox() as sb:
        with raises(TimeoutError, "^$"):
            await asyncio.wait_for(sb.shell("sleep 300"), 0.2)
        assert (await sb.run("6 * 7")).value == 42


with Client() as client:
    sb = client.sandbox("a", tools={"here": lambda: sys.platform})
    for part in (calls, files, processes):
        part(client, sb)
        print(part.__name__)
    sb.destroy()
asyncio.run(in_a_loop())
print("asyncio")
