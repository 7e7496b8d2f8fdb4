"""Real rootless Podman and Docker, each with storage of its own. Root runs them as the runner's account."""

import contextlib
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import attrs
import pytest

from isolate.host import lifeline
from isolate.host.engine import discovery
from tests.host import read_process
from tests.waiting import eventually, seconds
from tools.runner import DAEMON_PATH, account

from .programs import require

KINDS = ("podman", "docker")
SETTINGS = {
    # Debian's crun refuses a hybrid cgroup hierarchy.
    "containers.conf": '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\n',
    "registries.conf": '[[registry]]\nlocation = "127.0.0.1"\ninsecure = true\n',
    "daemon.json": "{}",
}
# The SDK leaves its socket open when it cannot connect, and a dying engine may still pass our probe.
sdk_may_fail_to_connect = pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning")


@attrs.frozen
class Home:
    """A throw-away home. Programs that are run with `env` keep all of their state in it."""

    path: Path
    user: pwd.struct_passwd

    @property
    def env(self):
        return {
            "PATH": DAEMON_PATH,
            "USER": self.user.pw_name,
            "HOME": str(self.path),
            "XDG_RUNTIME_DIR": str(self.path / "run"),
            "CONTAINERS_CONF": str(self.path / "containers.conf"),
            "CONTAINERS_REGISTRIES_CONF": str(self.path / "registries.conf"),
        }

    def command(self, *argv):
        """`argv`, as the home's owner and in it."""
        ids = f"--reuid={self.user.pw_uid}", f"--regid={self.user.pw_gid}", "--clear-groups"
        drop = ["setpriv", *ids] if os.geteuid() == 0 else []
        return [*drop, "env", f"--chdir={self.path}", *map(str, argv)]


@attrs.frozen
class RunningEngine:
    kind: str
    socket: Path
    home: Home
    _process: contextlib.ExitStack

    @property
    def url(self):
        return f"unix://{self.socket}"

    def client(self):
        """The SDK's low-level client, as a context manager."""
        import docker

        return docker.APIClient(self.url)

    def load(self, archive, name):
        """Load an archive in the "docker" format as `name`, such as "localhost/app:1". Returns its id."""
        with self.client() as api, open(archive, "rb") as file:
            said = "".join(str(event) for event in api.load_image(file))
            assert "sha256:" in said, said
            image = "sha256:" + said.rpartition("sha256:")[2][:64]
            api.tag(image, *name.rsplit(":", 1))
        return image

    def stop(self):
        self._process.close()

    def restart(self):
        self.stop()
        self.socket.unlink(missing_ok=True)
        # Docker takes a containerd that nobody has reaped yet for one that still runs.
        (self.home.path / "run/docker/containerd/containerd.pid").unlink(missing_ok=True)
        _serve(self.kind, self.home, self._process)


@contextlib.contextmanager
def home():
    user = account.account() if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
    # Not in TMPDIR, which may be root's alone, or too long for a socket's path.
    place = Home(Path(tempfile.mkdtemp(prefix="isolate-engine-", dir="/tmp")), user)
    try:
        (place.path / "run").mkdir(0o700)
        for name, text in SETTINGS.items():
            (place.path / name).write_text(text)
        for path in *place.path.iterdir(), place.path:
            os.chown(path, user.pw_uid, user.pw_gid)
        yield place
    finally:
        # Podman leaves a process behind, to hold its user namespace.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            os.kill(int((place.path / "run/libpod/tmp/pause.pid").read_text()), signal.SIGKILL)
        _end_shims(place)
        shutil.rmtree(place.path, ignore_errors=True)
        if place.path.exists():  # What is left belongs to subordinate ids.
            subprocess.run([require("rootlesskit"), "rm", "-rf", place.path], check=True)


def _end_shims(place):
    """A shim is made to outlive its Docker, and waits for the next. This home's name their socket in it."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        program, *arguments = read_process(pid, "cmdline").split("\0")
        if "containerd-shim" in program and any(word.startswith(f"{place.path}/") for word in arguments):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)


@contextlib.contextmanager
def running(kind):
    """Start "podman" or "docker", on its usual socket beneath `home.env["XDG_RUNTIME_DIR"]`."""
    with home() as place, contextlib.ExitStack() as process:
        yield RunningEngine(kind, _serve(kind, place, process), place, process)


def _serve(kind, place, process):
    path, argv = {"podman": _podman, "docker": _docker}[kind](place)
    log = place.path / "log"
    with log.open("wb") as file:
        service = lifeline.start(place.command(*argv), process, stdout=file, stderr=file, env=place.env)
    eventually(lambda: service.poll() is not None or _accepts(path), within=60)
    assert _accepts(path), log.read_text()
    assert _answers(path), log.read_text()
    return path


def _answers(path):
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(ConnectionError):
        probe.settimeout(seconds(60))
        probe.connect(str(path))
        probe.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
        return b" 200 " in probe.recv(100)


def hide_the_machines_own(monkeypatch, folder):
    """Keep this process from any engine that the test did not start, until the test names one."""
    for name in list(os.environ):
        if name.startswith(("DOCKER_", "CONTAINER_", "CONTAINERS_", "XDG_", "REGISTRY_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    monkeypatch.setenv("ISOLATE_ENGINE", "none")
    monkeypatch.setattr(discovery, "SYSTEM_SOCKETS", ())


def _podman(place):
    path = place.path / "run/podman/podman.sock"
    subprocess.run(place.command("mkdir", "-p", path.parent), check=True)
    return path, [require("podman"), "system", "service", "--time=0", f"unix://{path}"]


def _docker(place):
    """The daemon shares the host's network namespace, to which its threads cannot return once they have
    set up a container's. So only a daemon that has run no container pulls reliably.
    """
    path = place.path / "run/docker.sock"
    return path, [
        require("rootlesskit"),
        f"--state-dir={place.path}/rootlesskit",
        "--copy-up=/etc",
        "--copy-up=/run",
        "--propagation=rslave",
        "sh",
        "-c",
        # These are links to the host's own, which the daemon could not write to.
        'rm -f /run/docker /run/containerd /run/xtables.lock /etc/docker && exec "$@"',
        "sh",
        require("dockerd"),
        "--rootless",
        f"--host=unix://{path}",
        f"--config-file={place.path}/daemon.json",
        "--bridge=none",
        "--iptables=false",
        "--ip-forward=false",
        "--ip-masq=false",
    ]


def _accepts(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0
