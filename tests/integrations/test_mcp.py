import base64
import io
import os
import subprocess
import sys

import anyio
import pytest
from mcp import Client, StdioServerParameters
from PIL import Image

from isolate import Limits
from isolate.integrations.mcp import create_server
from tests.test_examples import EXAMPLES

pytestmark = pytest.mark.anyio


async def say(client, tool, *, fails=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == fails, result
    return result.content[0].text


async def test_over_stdio_with_the_policy_of_the_command_line(backend, tmp_path):
    if not isinstance(backend, str):
        pytest.skip("a command line can only name a backend")
    (tmp_path / "given.txt").write_text("from the host")
    flags = ["--backend", backend, "--mount", f"{tmp_path}:/data", "--env", "COLOUR=red"]
    server = StdioServerParameters(
        command=sys.executable, args=["-m", "isolate", "mcp", *flags], env=dict(os.environ, HOST_ONLY="1")
    )
    async with Client(server) as client:
        tools = (await client.list_tools()).tools
        arguments = {name for tool in tools for name in tool.input_schema["properties"]}
        assert arguments == {
            "code",
            "language",
            "command",
            "timeout",
            "path",
            "offset",
            "content",
            "encoding",
        }
        assert await say(client, "run_command", command="echo $COLOUR$HOST_ONLY") == "red"
        assert await say(client, "read_file", path="/data/given.txt") == "from the host"
        assert "Read-only" in await say(client, "write_file", path="/data/new", content="", fails=True)
        assert await say(client, "run_code", code="x = 6") == "[no output]"
        assert await say(client, "run_code", code="x * 7") == "42"
        await say(client, "reset")
        assert "NameError" in await say(client, "run_code", code="x", fails=True)
    assert os.listdir(tmp_path) == ["given.txt"]


async def test_files_and_images(backend):
    async with Client(create_server(backend)) as client:
        for content in ('{"a": 1}', "null", "é\r\n"):
            await say(client, "write_file", path="in/a", content=content)
            assert await say(client, "read_file", path="in/a") == content
        await say(client, "write_file", path="in/b", content="AAEC", encoding="base64")
        assert await say(client, "list_files", path="in") == "file 4 'a'\nfile 3 'b'"
        assert "binary file of 3 bytes" in await say(client, "read_file", path="in/b", fails=True)
        await say(client, "write_file", path="long", content="a" * 20_000 + "end")
        assert (await say(client, "read_file", path="long")).endswith("offset=20000]")
        assert await say(client, "read_file", path="long", offset=20_000) == "end"

        code = "from PIL import Image; i = Image.new('RGB', (3, 2)); i.save('i.jpg'); display(*[i] * 25)"
        text, *shown = (await client.call_tool("run_code", {"code": code})).content
        [read] = (await client.call_tool("read_file", {"path": "i.jpg"})).content
        assert (len(shown), "first 20 of 25" in text.text) == (20, True)
        for content, kind in ((shown[0], "PNG"), (read, "JPEG")):
            image = Image.open(io.BytesIO(base64.b64decode(content.data)))
            assert (image.format, image.size, content.mime_type) == (kind, (3, 2), f"image/{kind.lower()}")


async def test_bad_calls_are_tool_errors_and_the_server_goes_on(backend):
    async with Client(create_server(backend, limits=Limits(output="1MiB"))) as client:
        for tool, arguments, complaint in [
            ("run_code", {}, "Field required"),
            ("run_code", {"code": 1}, "valid string"),
            ("run_code", {"code": "1", "language": "cobol"}, "'python', 'bash' or 'javascript'"),
            ("run_code", {"code": "1", "timeout": -1}, "greater than 0"),
            ("run_command", {"command": "exit 3"}, "Exit code 3"),
            ("run_command", {"command": "sleep 300", "timeout": 0.2}, "Timed out after 0.2 s"),
            ("read_file", {"path": "absent"}, "No such file"),
            ("read_file", {"path": "a\0b"}, "not a path"),
            ("list_files", {"path": "/etc/passwd"}, "Not a directory"),
            ("write_file", {"path": "a", "content": "?", "encoding": "base64"}, "base64"),
        ]:
            assert complaint in await say(client, tool, fails=True, **arguments)
        assert len(await say(client, "run_command", command="head -c 5000000 /dev/zero | tee big")) <= 20_000
        assert "1048576" in await say(client, "read_file", path="big", fails=True)
        await say(client, "run_code", code="x = 1")
        with anyio.move_on_after(0.5):
            await client.call_tool("run_code", {"code": "import time; time.sleep(300)"})
        assert await say(client, "run_code", code="x", timeout=60) == "1"


async def test_a_model_cannot_lengthen_the_timeout(backend):
    async with Client(create_server(backend, limits=Limits(timeout=0.5))) as client:
        text = await say(client, "run_command", command="sleep 300", timeout=300, fails=True)
        assert "Timed out after 0.5 s" in text


async def test_a_dead_sandbox_is_reported_and_replaced(backend):
    async with Client(create_server(backend)) as client:
        await say(client, "write_file", path="a", content="")
        # The host destroys a sandbox that sends an output of a forbidden kind.
        forge = "display.__globals__['collector']._outputs.append({'made/up': ''})"
        assert "next call gets a new sandbox" in await say(client, "run_code", code=forge, fails=True)
        assert await say(client, "list_files") == "[empty]"


@pytest.mark.parametrize(
    ("flags", "code", "complaint"),
    [(["--memory", "much"], 2, "limits.memory"), (["--image", "/absent/image.tar"], 2, "/absent/image.tar")],
)
def test_a_server_that_cannot_work_says_so_at_once(flags, code, complaint):
    argv = [sys.executable, "-m", "isolate", "mcp", *flags]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (code, "")
    assert done.stderr.startswith("isolate: ")
    assert complaint in done.stderr


@pytest.mark.parametrize(
    ("module", "code", "extra"),
    [
        ("mcp", "isolate.cli.main(['mcp'])", "mcp"),
        ("zmq", "isolate.cli.main(['kernel', 'install'])", "jupyter"),
        ("smolagents", "import isolate.integrations.smolagents", "smolagents"),
    ],
)
def test_a_missing_extra_gives_the_install_command(module, code, extra):
    script = f"import sys, isolate.cli; sys.modules[{module!r}] = None; {code}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode
    assert f"pip install 'isolate-sandbox[{extra}]'" in done.stderr


def test_the_example():
    output = subprocess.check_output([sys.executable, EXAMPLES / "mcp_client.py"], text=True)
    assert output.startswith("total: 230\n")
    assert output.endswith("plot: image/png\n")


async def test_the_install_tool_is_there_only_with_the_flag(index, tmp_path, monkeypatch):
    monkeypatch.setenv("ISOLATE_CACHE", str(tmp_path))
    index.add("otter", "1.0")
    async with Client(create_server()) as client:
        assert "install" not in [tool.name for tool in (await client.list_tools()).tools]
    argv = ["-m", "isolate", "mcp", "--install"]
    async with Client(
        StdioServerParameters(command=sys.executable, args=argv, env=dict(os.environ))
    ) as client:
        assert "by name" in await say(client, "install", packages=["-e ."], fails=True)
        assert await say(client, "install", packages=["otter"]) == "Installed otter 1.0."
        assert await say(client, "run_code", code="import otter; otter.VERSION") == "'1.0'"
