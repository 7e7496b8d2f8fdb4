"""A hint is right or absent."""

import contextlib
import importlib.util
import os
import re
import shutil
import socket
import subprocess
import tempfile
import warnings
from pathlib import Path

import pytest

from isolate import Limits, Mount, Network, Sandbox, WeakerIsolationWarning
from isolate.describe.debugging import core_pattern
from isolate.session.hints.scene import Scene
from tests.conformance.failures import NOT_THE_POLICYS, THE_POLICYS
from tests.conformance.test_debug import require_inside

PROGRAMS = ("node", "gcc", "g++", "make", "git", "curl", "service", "dpkg", "unshare", "wget", "pip")
PACKAGES = ("matplotlib", "pandas", "requests")
SYSTEM = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
FILES = {
    "host": ("data.csv", "two words.txt", "tool.py", "lib.js", "main.c", "own.h", "Makefile"),
    "ro": ("file",),
    "copied": (".env", "kept.txt", "doomed.txt"),
    "rw": ("locked/f", ".env"),
    "bin": ("hosts-own-tool",),
    "cwd": ("callers.csv", "callers_module.py"),
    "private": (".hidden", ".ssh/config", "api_key.txt", "server.pem"),
}


@pytest.fixture(scope="module")
def places():
    """What each @name stands for. All can read the files, so that only the policy is in the way."""
    with tempfile.TemporaryDirectory() as top, socket.create_server(("127.0.0.1", 0)) as listener:
        names = {name: f"{top}/{name}" for name in (*FILES, "worktree")}
        for path in (Path(top, folder, name) for folder in FILES for name in FILES[folder]):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o755)
        Path(top).chmod(0o755)
        Path(top, "ro/link").symlink_to(f"{top}/host/data.csv")
        Path(top, "private/shown").symlink_to("../host/data.csv")
        Path(top, "private/untold").symlink_to(".ssh/config")
        Path(top, "ro/old.log").write_text("cat: /etc/passwd: No such file or directory\nPermission denied\n")
        git = ["git", "-C", f"{top}/host/repo", "-c", "user.name=a", "-c", "user.email=a@b.invalid"]
        os.mkdir(f"{top}/host/repo")
        for words in ("init", "commit --allow-empty -m first", f"worktree add {top}/worktree"):
            subprocess.run([*git, *words.split()], check=True, capture_output=True)
        yield {**names, "port": str(listener.getsockname()[1])}


@pytest.fixture(scope="module")
def sandbox(backend, places):
    """Gives the sandbox of a kind, which the rows share."""
    copy = Mount(places["copied"], "/workspace/copy", "copy", exclude=[".env"])
    kinds = {
        "plain": {"mounts": [Mount(places["ro"]), Mount(places["worktree"]), copy]},
        "live": {"mounts": [Mount(places["rw"], "/data", "rw", exclude=[".env"], readonly=["locked"])]},
        "online": {"network": Network([f"own.test:{places['port']}"], {"own.test": "127.0.0.1"})},
        "small": {"limits": Limits(disk="8MiB")},
        "few": {"limits": Limits(processes=24)},
        "strict": {"syscalls": "strict"},
        "debug": {"syscalls": "debug"},
        "root": {"allow_root": True},
    }
    started = {}
    with contextlib.ExitStack() as stack:

        def of_kind(kind):
            if kind not in started or not started[kind].alive:
                with warnings.catch_warnings(action="ignore", category=WeakerIsolationWarning):
                    started[kind] = stack.enter_context(Sandbox(backend, **kinds[kind]))
            return started[kind]

        yield of_kind


@pytest.fixture
def fail(sandbox, places, monkeypatch):
    """Runs a row, and gives its result and its words."""
    monkeypatch.setenv("CALLERS_OWN", "unseen")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{places['bin']}")
    monkeypatch.chdir(places["cwd"])
    monkeypatch.syspath_prepend(places["cwd"])

    def run(kind, language, code, *words):
        needed = {*re.findall(r"[\w+]+", code), *["node"] * (language == "javascript")}
        missing = [name for name in PROGRAMS if name in needed and not shutil.which(name, path=SYSTEM)]
        missing += [name for name in PACKAGES if name in needed and not importlib.util.find_spec(name)]
        if missing:
            pytest.skip(f"{missing[0]} is not installed")
        if code == "ulimit -c unlimited" and core_pattern().startswith(b"|"):
            pytest.skip("where core dumps are piped, this succeeds and changes nothing")
        sb = sandbox(kind)
        for debugger in needed & {"gdb", "strace"}:
            require_inside(sb, debugger)
        names = {**places, "workdir": sb.workdir}
        code, *words = (re.sub(r"@([a-z]+)", lambda name: names[name[1]], text) for text in (code, *words))
        as_root = kind == "root" and language == "bash"
        result = sb.shell(code, user="root") if as_root else sb.run(code, language=language)
        assert not result.ok, result
        return result, words

    return run


def title(row):
    return re.sub(r"\W+", "-", row[2])[:60].strip("-")


@pytest.mark.parametrize("row", THE_POLICYS, ids=title)
def test_a_failure_that_is_the_policys_doing_names_the_setting(fail, row, differences, sandbox):
    result, words = fail(*row)
    if row[0] == "online" and "curl" not in row[2] and not sandbox("online").describe().network["plain_tcp"]:
        words = ["only by the proxy"]
    if "'/etc/dpkg" in result.stderr and "tmp" in differences:  # it is stopped sooner
        words = [differences["tmp"]]
    assert [word for word in words if word not in result.hint] == [], str(result)


@pytest.mark.parametrize("row", NOT_THE_POLICYS, ids=title)
def test_any_other_failure_gets_no_hint(fail, row):
    result, _ = fail(*row)
    assert result.hint == "", str(result)


@pytest.mark.parametrize("name", FILES["private"])
def test_a_hint_does_not_tell_whether_the_host_has_a_private_file(fail, name, differences):
    assert fail("plain", "bash", f"cat @private/{name}")[0].hint == differences.get("tmp", "")


def test_nor_through_a_link_on_the_host(fail, differences):
    assert "`mounts`" in fail("plain", "javascript", "fs.readFileSync('@private/shown')")[0].hint
    assert fail("plain", "javascript", "fs.readFileSync('@private/untold')")[0].hint == differences.get(
        "tmp", ""
    )


def test_nor_whether_the_caller_has_a_credential(fail, monkeypatch):
    row = ("plain", "python", "import os; os.environ['OWN_API_KEY']")
    without = fail(*row)[0].hint
    monkeypatch.setenv("OWN_API_KEY", "unseen")
    assert fail(*row)[0].hint == without
    assert "`secrets`" in without


def test_only_a_failure_with_a_lead_is_looked_into(sandbox, monkeypatch):
    sb, asked, ask = sandbox("plain"), [], Scene.ask
    monkeypatch.setattr(Scene, "ask", lambda *arguments: asked.append(arguments) or ask(*arguments))
    assert (sb.shell("cat /absent; true").ok, sb.run("1 / 0").ok, asked) == (True, False, [])
    assert (sb.shell("for i in $(seq 200); do cat absent$i absent$i; done").ok, len(asked)) == (False, 1)


@pytest.mark.parametrize("unit", ["'", " ", "/a", ": ", "\\0", "(", "\\n", '  File "a", line 1\\n', "\\x1b["])
def test_output_that_is_made_to_confuse_gets_no_hint(sandbox, unit):
    words = "'No such ' + 'file or directory'"
    result = sandbox("plain").run(f"raise OSError(2, {words} + '''{unit} '''[:-1] * 100_000)")
    assert (result.error.name, result.hint) == ("FileNotFoundError", "")


def test_a_declared_difference_explains_only_its_own_errors(sandbox, differences):
    sb = sandbox("plain")
    result = sb.run("import os; open('tagged', 'w').close(); os.setxattr('tagged', 'user.a', b'')")
    assert result.hint == differences.get("ipc", "")
    assert sb.run("import os; raise OSError(95, os.strerror(95))").hint == ""
