"""E2B's own SDKs against `isolate serve`: Python, sync and async, and JavaScript."""

import asyncio
import io
import os
import shutil
import subprocess
from pathlib import Path

import e2b
import httpx
import pytest
from e2b import CommandExitException, FileType, PtySize, SandboxException, SandboxQuery, SandboxState
from e2b_code_interpreter import AsyncSandbox, Sandbox

from isolate import backends
from isolate.images import tag
from tests.backends import require
from tests.host import plant
from tests.integrations.e2b_server import IMAGE, OTHER_TOKEN, fetch, server  # noqa: F401
from tests.support import archives, built
from tests.waiting import eventually

pytestmark = pytest.mark.usefixtures("server")
NPM_PACKAGES = ("e2b@2", "@e2b/code-interpreter@2")


@pytest.fixture(scope="module")
def box(server):  # noqa: F811
    with Sandbox.create(envs={"GREETING": "hello"}, metadata={"for": "a b&c"}, timeout=3600) as sandbox:
        yield sandbox


def test_commands_have_e2bs_user_and_home(box):
    result = box.commands.run("id -un; pwd; echo $HOME $GREETING $A; echo no >&2", envs={"A": "b"})
    assert (result.stdout, result.stderr) == ("user\n/home/user\n/home/user hello b\n", "no\n")
    assert box.commands.run("id -u; pwd", user="root", cwd="/tmp").stdout == "0\n/tmp\n"
    with pytest.raises(CommandExitException) as raised:
        box.commands.run("head -c 1000000 /dev/zero; exit 3")
    assert (raised.value.exit_code, len(raised.value.stdout)) == (3, 1000000)
    with pytest.raises(e2b.TimeoutException):
        box.commands.run("sleep 600", timeout=0.3)
    assert eventually(lambda: not box.commands.list())
    assert box.commands.run("sleep 600 & echo left").stdout == "left\n"


def test_a_background_command_is_found_again(box):
    first = box.commands.run("cat", background=True, stdin=True)
    first.disconnect()
    assert [each.args[-1] for each in box.commands.list() if each.pid == first.pid] == ["cat"]
    again = box.commands.connect(first.pid)
    again.send_stdin(b"\xfb\xff then text")
    again.close_stdin()
    assert again.wait().stdout == "\ufffd\ufffd then text"
    sleeper = box.commands.run("sleep 600", background=True)
    assert (box.commands.kill(sleeper.pid), box.commands.kill(sleeper.pid)) == (True, False)


def test_a_terminal(box):
    terminal, shown = box.pty.create(PtySize(rows=24, cols=80)), []
    box.pty.resize(terminal.pid, PtySize(rows=31, cols=97))
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=shown.append)
    assert b"31 97" in b"".join(shown)


def test_files(box):
    files, large = box.files, os.urandom(3_000_000)
    assert files.write("d/a.txt", "é\r\n", metadata={"by": "ada"}).path == "/home/user/d/a.txt"
    files.write_files([{"path": "d/e/b", "data": large}, {"path": "d/c", "data": ""}])
    files.write("/root/z", io.BytesIO(large), user="root", gzip=True, use_octet_stream=True)
    assert files.read("~/d/a.txt") == "é\r\n"
    assert files.read("d/e/b", format="bytes") == files.read("z", format="bytes", user="root") == large
    assert [(each.name, each.type) for each in files.list("d", depth=2)] == [
        ("a.txt", FileType.FILE),
        ("c", FileType.FILE),
        ("e", FileType.DIR),
        ("b", FileType.FILE),
    ]
    moved = files.rename("d/a.txt", "/tmp/new/a")
    assert (moved.owner, moved.size, moved.mode, moved.metadata) == ("user", 4, 0o644, {"by": "ada"})
    assert (files.make_dir("d/f"), files.make_dir("d/f")) == (True, False)
    with pytest.raises(SandboxException, match="Permission denied"):
        files.write("/root/z", "the user's")
    files.remove("d")
    with pytest.raises(e2b.FileNotFoundException):
        files.read("d/c")
    httpx.post(box.upload_url("signed"), files={"file": b"by a link"}).raise_for_status()
    assert httpx.get(box.download_url("signed", use_signature_expiration=600)).text == "by a link"


def test_a_watch(box):
    box.files.make_dir("watched")
    watch = box.files.watch_dir("watched", recursive=True)
    box.files.write("watched/new/a", "text")
    seen = {(event.name, event.type.value) for event in watch.get_new_events()}
    assert seen == {("new", "create"), ("new/a", "create"), ("new/a", "write")}
    box.files.remove("watched/new/a")
    assert [(event.name, event.type.value) for event in watch.get_new_events()] == [("new/a", "remove")]
    watch.stop()
    with pytest.raises(e2b.FileNotFoundException):
        box.files.watch_dir("nowhere")


def test_code_and_contexts(box):
    ran = box.run_code("x = {'a': [1]}; print('out'); display('shown'); x")
    assert ran.logs.stdout == ["out\n"]
    assert [(each.text, each.is_main_result) for each in ran.results] == [("shown", False), (ran.text, True)]
    assert ran.results[1].json == {"a": [1]}
    other = box.create_code_context(cwd="/tmp")
    assert box.run_code("x", context=other).error.name == "NameError"
    code = "import os; y = os.getcwd() + os.environ['A']; y"
    assert box.run_code(code, context=other, envs={"A": "!"}).text == "/tmp!"
    box.restart_code_context(other)
    assert box.run_code("'y' in dir()", context=other).text == "False"
    box.remove_code_context(other)
    assert other.id not in [each.id for each in box.list_code_contexts()]
    assert box.run_code("echo $GREETING", language="bash").logs.stdout == ["hello\n"]
    with pytest.raises(e2b.TimeoutException):
        box.run_code("import time; time.sleep(600)", timeout=0.5)
    assert box.run_code("x['a']").text == "[1]"


def test_a_frame_has_its_data_and_a_figure_its_chart(box):
    code = """
        import pandas, matplotlib.pyplot as plt
        frame = pandas.DataFrame({"n": [1.5, None], "day": pandas.to_datetime(["2020-01-02", None])})
        _, (bars, line, boxes) = plt.subplots(1, 3)
        boxes.boxplot([[1, 2, 3, 4, 50]])
        bars.barh(["a", "b"], [3, 4], label="sold")
        line.plot([1, 2], [5, 6]); line.set_xlabel("Time (s)")
        plt.show()
        frame
    """
    figure, frame = box.run_code(code).results
    assert frame.data == {"n": [1.5, None], "day": ["2020-01-02T00:00:00", None]}
    bars, line, boxes = figure.chart.elements
    assert [(box.min, box.median, box.max, box.outliers) for box in boxes.elements] == [(1, 3, 4, [50])]
    assert [(bar.label, bar.value, bar.group) for bar in bars.elements] == [
        ("a", 3, "sold"),
        ("b", 4, "sold"),
    ]
    assert (line.x_unit, line.elements[0].points) == ("s", [(1, 5), (2, 6)])
    assert figure.png.startswith("iVBOR")


def test_listing_and_metrics(box):
    with Sandbox.create(metadata={"for": "a b&c"}) as later:
        pages = Sandbox.list(SandboxQuery(metadata={"for": "a b&c"}), limit=1)
        ids = [[each.sandbox_id for each in pages.next_items()] for _ in range(2)]
        assert (ids, pages.has_next) == ([[later.sandbox_id], [box.sandbox_id]], False)
    box.files.write("ballast", bytes(2**20))
    sample = box.get_metrics()[-1]
    assert 2**20 < sample.mem_used < sample.mem_total
    assert 2**20 <= sample.disk_used < sample.disk_total


def test_a_timeout_kills_or_pauses():
    doomed, kept = Sandbox.create(), Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    waiting = doomed.commands.run("sleep 600", background=True)
    kept.files.write("a", "kept")
    doomed.set_timeout(0)
    kept.set_timeout(0)
    with pytest.raises(e2b.TimeoutException):
        waiting.wait()
    assert (doomed.is_running(), doomed.kill()) == (False, False)
    assert eventually(lambda: kept.get_info().state == SandboxState.PAUSED)
    assert kept.files.read("a") == "kept"
    assert (kept.is_running(), kept.kill()) == (True, True)


def test_pause_fork_and_snapshot():
    with Sandbox.create() as first:
        first.run_code("x = 6; open('a', 'w').write('first')")
        snapshot = first.create_snapshot(name="kept")
        assert (first.pause(keep_memory=False), first.pause(), first.is_running()) == (True, False, False)
        with pytest.raises(SandboxException, match="paused"):
            first.files.read("a")
        lost = Sandbox.connect(first.sandbox_id).run_code("x")
        assert lost.error.name == "NameError"
        assert "without its variables" in lost.logs.stderr[0]
        with first.fork()[0] as twin, Sandbox.create("kept") as restored:
            first.files.write("a", "changed")
            for each in twin, restored:
                assert each.commands.run("id -un; cat a").stdout == "user\nfirst"
                assert each._envd_access_token != first._envd_access_token
    assert [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in range(2)] == [True, False]


def test_where_the_backend_can_a_pause_and_a_fork_keep_variables():
    require("gvisor")
    if not backends.resolve("gvisor").can_checkpoint():
        pytest.skip("this runsc takes no checkpoints")
    with Sandbox.create("deep") as first:
        first.run_code("x = 6")
        first.pause()
        assert first.connect().run_code("x").text == "6"
        with first.fork()[0] as twin:
            assert [each.run_code("x += 1; x").text for each in (first, twin)] == ["7", "7"]
        first.pause(keep_memory=False)
        assert first.connect().run_code("x").error.name == "NameError"


def test_the_network_is_held_to_the_servers_policy(server):  # noqa: F811
    def reached(sandbox):
        tries = (f"{fetch(f'http://{name}.test:{server.outside.port}')} >&2 && echo {name}" for name in "ab")
        return " ".join(sandbox.commands.run(f"{'; '.join(tries)}; true").stdout.split())

    closed = {"deny_out": ["0.0.0.0/0"]}
    with Sandbox.create("base", network={**closed, "allow_out": ["a.test"]}) as sandbox:
        assert reached(sandbox) == "a"
        sandbox.update_network({})
        assert reached(sandbox) == "a b"
        with pytest.raises(SandboxException, match=r"does not allow 'c\.test'"):
            sandbox.update_network({**closed, "allow_out": ["c.test"]})
        with pytest.raises(SandboxException, match="not supported"):
            sandbox.update_network({"deny_out": ["127.0.0.1"]})
    with Sandbox.create("base", allow_internet_access=False) as sandbox:
        assert reached(sandbox) == ""


def test_what_is_not_served_says_so(box):
    for attempt in (
        lambda: Sandbox.create(volume_mounts={"/data": "volume"}),
        lambda: Sandbox.create("base", mcp={"a": {}}),
        lambda: box.create_code_context(language="java"),
        lambda: e2b.Volume.create("volume"),
    ):
        with pytest.raises(Exception, match="not supported"):
            attempt()
    with pytest.raises(SandboxException, match="template 'nothing' was not found"):
        Sandbox.create("nothing")


def test_async():
    async def main():
        async with await AsyncSandbox.create() as sandbox:
            events, lines = asyncio.Queue(), []
            watch = await sandbox.files.watch_dir("/home/user", events.put_nowait)
            await sandbox.files.write("a", "6")
            assert (await events.get()).name == "a"
            await watch.stop()
            command = sandbox.commands.run("cat a", on_stdout=lines.append)
            cell, _ = await asyncio.gather(sandbox.run_code("int(open('a').read()) * 7"), command)
            assert (cell.text, lines) == ("42", ["6"])
        assert not await sandbox.is_running()

    asyncio.run(main())


def test_a_template_is_built_kept_and_its_owners_alone(server, tmp_path):  # noqa: F811
    tag(built.archive(tmp_path, archives.file("bin/bash", b'#!/bin/sh\nexec sh "$@"\n', 0o755)), IMAGE)
    context = plant(tmp_path / "context", {"site/index.html": "page", "it's $here": "odd"})
    template = (
        e2b.Template(file_context_path=context)
        .from_image(IMAGE)
        .run_cmd("mkdir /work && chown user /work", user="root")
        .set_workdir("/work")
        .copy("site", "site")
        .copy("it's $here", "/opt/", mode=0o600)
        .set_envs({"A": 'say "a" \\'})
        .run_cmd(f"id -un > by; wget -qO got http://a.test:{server.outside.port}")
        .set_start_cmd("sleep 0.3; cat site/index.html > /tmp/ready; sleep 600", "test -s /tmp/ready")
    )
    lines = []
    e2b.Template.build(template, "mine", memory_mb=256, on_build_logs=lambda line: lines.append(line.message))
    assert any("RUN" in line for line in lines)
    script = 'cat by got /tmp/ready /opt/it*; stat -c %a%U /opt/it*; printf %s "$A"'
    expected = 'user\na.testpageodd600user\nsay "a" \\'
    with Sandbox.create("mine") as sandbox:
        assert sandbox.commands.run(script).stdout == expected
        server.stop()
        server.start()
        assert sandbox.commands.run(script).stdout == expected
    e2b.Template.assign_tags("mine", "stable")
    with Sandbox.create("mine:stable") as sandbox:
        assert sandbox.get_info().memory_mb == 256
    with pytest.raises(SandboxException, match="was not found"):
        Sandbox.create("mine", api_key=OTHER_TOKEN)
    with pytest.raises(e2b.BuildException, match="its own words"):
        e2b.Template.build(
            e2b.Template().from_template("mine").run_cmd("echo its o''wn words; false"), "broken"
        )
    assert (Sandbox.delete_snapshot("mine"), e2b.Template.exists("mine")) == (True, False)


def test_javascript():
    if not shutil.which("npm"):
        pytest.skip("needs Node.js and npm")
    folder = Path.home() / ".cache/isolate-tests/e2b-js"
    if not (installed := folder / "installed").exists():
        options = ["--prefix", folder, "--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"]
        usual = {name: x for name, x in os.environ.items() if name.lower() != "no_proxy"}
        subprocess.run(["npm", "install", *options, *NPM_PACKAGES], check=True, env=usual)
        installed.touch()
    script = Path(__file__).with_name("e2b_client.mjs").read_text()
    said = subprocess.check_output(["node", "--input-type=module"], input=script, text=True, cwd=folder)
    assert said == "done\n"
