"""Real debugging tools under `syscalls="debug"`, in every backend. py-spy and debugpy come from the index."""

import json
import socket

import pytest

from isolate import Mount, Sandbox
from tests.host import CHECKOUT, plant
from tests.support import docs
from tests.waiting import eventually, seconds

pytestmark = pytest.mark.timeout(seconds(400))

PROGRAM = """
#include <stdlib.h>
int first(int *numbers) { return *numbers; }
int main(int count, char **words) {
    if (count == 1) return first(0);
    char *lost = malloc(40);
    lost = 0;
    return 0;
}
"""


@pytest.fixture(scope="module")
def debug(backend):
    with Sandbox(backend, syscalls="debug") as sb:
        sb.files.write_text("bug.c", PROGRAM)
        sb.shell("gcc -g bug.c -o bug && gcc -g -fsanitize=address bug.c -o sanitized").check()
        yield sb


@pytest.mark.parametrize(
    ("command", "finding"),
    [
        ("gdb -batch -ex run -ex backtrace ./bug", "in first (numbers=0x0) at bug.c:3"),
        ("strace ./bug", "si_code=SEGV_MAPERR"),
        ("valgrind --leak-check=full ./bug leak", "40 bytes in 1 blocks are definitely lost"),
        ("./sanitized leak", "Direct leak of 40 byte(s)"),
    ],
)
def test_a_tool_finds_the_bug(debug, command, finding):
    assert finding in debug.shell(f"{command} 2>&1").stdout


def test_gdb_reads_a_core_file(debug):
    if "core_files" in debug.describe().not_covered:
        pytest.skip("a listed gap: core_files")
    assert "first (numbers=0x0)" in debug.shell("./bug; gdb -batch -ex backtrace bug *core*").stdout


def test_py_spy_sees_into_the_interpreter(debug):
    debug.install("py-spy")
    start = "import os, threading, time\ndef nap(): time.sleep(600)\nthreading.Thread(target=nap).start()"
    pid = debug.run(f"{start}\nos.getpid()").value
    assert "nap (" in debug.shell(f"py-spy dump --pid {pid}").check().stdout


class Editor:
    """The client's end of the Debug Adapter Protocol."""

    def __init__(self, stream):
        self._stream, self._count = stream, 0

    def send(self, command, **arguments):
        self._count += 1
        body = json.dumps({"seq": self._count, "type": "request", "command": command, "arguments": arguments})
        self._stream.write(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())
        self._stream.flush()

    def wait_for(self, name):
        while header := self._stream.readline():
            self._stream.readline()
            message = json.loads(self._stream.read(int(header.split()[1])))
            if name in (message.get("event"), message.get("command")):
                return message.get("body")
        raise ConnectionResetError

    def ask(self, command, **arguments):
        self.send(command, **arguments)
        return self.wait_for(command)


def test_an_editor_attaches_to_debugpy_as_the_manual_says(make, tmp_path):
    project = plant(tmp_path / "project", {"main.py": "answer = 6 * 7\nprint(answer)\n"})
    (launch,) = docs.blocks(CHECKOUT / "docs/debugging.md", "json")
    settings = json.loads(launch.replace("${workspaceFolder}", str(tmp_path)))
    sb = make(mounts=[Mount(project, "/workspace", "copy")])
    with sb.forward(5678) as forward:
        sb.install("debugpy")
        program = sb.spawn(["python", "-m", "debugpy", "--listen", "5678", "--wait-for-client", "main.py"])
        assert eventually(lambda: sb.shell("grep -q ':162E 0*:0000 0A' /proc/net/tcp").ok, within=60)
        address = forward.host, forward.port
        with socket.create_connection(address, seconds(60)) as line, line.makefile("rwb") as stream:
            editor = Editor(stream)
            editor.ask("initialize", adapterID="debugpy", linesStartAt1=True, pathFormat="path")
            editor.send("attach", **settings)
            editor.wait_for("initialized")
            editor.ask("setBreakpoints", source={"path": f"{project}/main.py"}, breakpoints=[{"line": 2}])
            editor.send("configurationDone")
            thread = editor.wait_for("stopped")["threadId"]
            frame = editor.ask("stackTrace", threadId=thread)["stackFrames"][0]
            assert (frame["source"]["path"], frame["line"]) == (f"{project}/main.py", 2)
            assert editor.ask("evaluate", expression="answer", frameId=frame["id"])["result"] == "42"
            editor.ask("continue", threadId=thread)
            editor.wait_for("terminated")
        assert program.stdout.read(timeout=seconds(60)) == b"42\n"
