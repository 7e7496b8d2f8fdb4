"""What the scenes share."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from isolate import Mount, Network, Sandbox, UnsupportedError
from isolate.shared.constants import PACKAGE_DIRECTORY

TOOLS = Path(os.environ["MAC_TOOLS"])

# Each step needs another of the profile's rules.
_ORDINARY_WORK = """
import multiprocessing, os, pty, shutil, socket, subprocess, tempfile
with tempfile.TemporaryFile() as file:
    file.write(b"x")
    file.truncate(0)
shutil.copy("/bin/true", "built")
subprocess.run(["./built"], check=True)
os.symlink("built", "link"); os.rename("link", "moved"); os.link("built", "twin"); os.mkfifo("fifo")
server = socket.create_server(("127.0.0.1", 0))
socket.create_connection(("localhost", server.getsockname()[1])); server.accept()
local = socket.socket(socket.AF_UNIX); local.bind("/tmp/socket"); local.listen()
socket.socket(socket.AF_UNIX).connect("/tmp/socket")
pty.openpty(); multiprocessing.Lock()
child = subprocess.Popen(["sleep", "100"]); child.kill()
child.wait()
"""


def refused(backend, *words, kind=UnsupportedError, **policy):
    try:
        with Sandbox(backend, **policy):
            raise AssertionError(f"{policy} started")
    except kind as error:
        message = str(error)
    assert all(word in message for word in words), message


def canary(target="/srv/private"):
    """A mount of a file that nothing but a label keeps from the code."""
    folder = Path(tempfile.mkdtemp(dir="/var/tmp"))
    folder.chmod(0o755)
    (folder / "canary").write_text("alive")
    return Mount(folder, target)


def reads(sb, path):
    result = sb.exec(["cat", path])
    assert result.stdout == "alive" or "Permission denied" in result.stderr, result
    return result.ok


def works(sb):
    assert sb.run(_ORDINARY_WORK).check().value == -9
    assert (
        sb.shell("echo a > /dev/null; ls / /dev /tmp > ~/x; ps -e > /dev/stdout; df .").check().stderr == ""
    )
    assert sb.shell("sleep 100", timeout=1).reason == "timeout"
    assert sb.files.read_text("/home/sandbox/x")
    sb.shell(f"cd {PACKAGE_DIRECTORY} && mkdir new && cp /bin/true new && new/true").check()


def protects_canary(backend, allowed, label, **setting):
    """`allowed` is a mount at /data that the label opens."""
    private = canary()
    with Sandbox(backend, mounts=[private]) as control:
        assert reads(control, "/srv/private/canary")
    with Sandbox(backend, mounts=[private, allowed], require=["mac"], **setting) as sb:
        assert sb.describe().mac == {"label": label, "enforced": True}, sb.describe().mac
        assert reads(sb, "/data/canary")
        assert not reads(sb, "/srv/private/canary")
        assert sb.run("open('/srv/private/canary')").error.name == "PermissionError"
        works(sb)


def root_is_held_too(backend, **setting):
    with Sandbox(backend, mounts=[canary()], allow_root=True, **setting) as sb:
        sb.shell("touch /tmp/a && chown sandbox /tmp/a", user="root").check()
        assert "Permission denied" in sb.shell("cat /srv/private/canary", user="root").stderr


def reaches_the_proxy(backend, **setting):
    code = "import urllib.request; urllib.request.urlopen('http://denied.invalid')"
    with Sandbox(backend, network=Network(allow=["allowed.invalid"]), **setting) as sb:
        result = sb.run(code)
        assert "403" in result.error.message, result
        assert result.denials


def as_user(*scenes):
    """In a delegated cgroup, as a login's is. Rootless Podman starts no container without one."""
    start = """
        own=/sys/fs/cgroup/$$; mkdir -p $own/session; echo +memory +pids +cpu > $own/cgroup.subtree_control
        chown -R lab $own; echo 0 > $own/session/cgroup.procs
        HOME=/home/lab ISOLATE_CGROUP=$own exec setpriv --reuid=lab --regid=lab --init-groups "$@"
    """
    subprocess.run(["sh", "-ec", start, "sh", sys.executable, "-m", __package__, *scenes], check=True)


@contextlib.contextmanager
def engine(kind):
    from isolate.backends import Container
    from isolate.host.engine import client
    from tests.support import engines
    from tests.waiting import seconds

    client._TIMEOUT_SECONDS = seconds(60)  # an emulated engine is slow
    with engines.running(kind) as running:
        yield Container(engine=running.url)
