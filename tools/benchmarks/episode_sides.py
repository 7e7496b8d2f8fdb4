"""Where an episode runs. Each side copies a repository in, yields a `Workspace`, and removes all at the end.

All run the host's programs and this Python, with no network and nothing pulled. A peer that has no calls
for files works on a copy on the host, which costs it the least.
"""

import contextlib
import io
import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from isolate import Mount, Sandbox

from . import libraries, peers
from .episode_script import Workspace

TOP = "/workspace"
ENV = {
    "PATH": f"{os.path.dirname(sys.executable)}:/usr/bin:/bin",
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "PYTHONDONTWRITEBYTECODE": "1",  # as in isolate's sandboxes
}


@contextlib.contextmanager
def ours(backend, repository):
    with Sandbox(backend, mounts=[Mount(repository, TOP, "copy")]) as sb:
        yield Workspace(
            lambda command: sb.shell(command).check().stdout, sb.files.read_text, sb.files.write_text
        )


@contextlib.contextmanager
def _copy_on_host(repository):
    """Yield a copy, and the functions that read and write in it."""
    with tempfile.TemporaryDirectory() as folder:
        top = Path(folder, "copy")
        subprocess.run(["cp", "-a", repository, top], check=True)
        yield top, (lambda path: (top / path).read_text(), lambda path, text: (top / path).write_text(text))


@contextlib.contextmanager
def no_sandbox(repository):
    with _copy_on_host(repository) as (top, files):

        def shell(command):
            return subprocess.check_output(command, shell=True, cwd=top, env=ENV, text=True)

        yield Workspace(shell, *files)


@contextlib.contextmanager
def sandlock(repository):
    import sandlock

    with _copy_on_host(repository) as (top, files):
        env = {**ENV, "HOME": str(top.parent), "TMPDIR": str(top.parent), "GIT_CONFIG_NOSYSTEM": "1"}
        paths = {"fs_readable": libraries.SANDLOCK_READS, "fs_writable": [str(top.parent), "/dev/null"]}
        with sandlock.Sandbox(**paths, cwd=str(top), env=env, clean_env=True) as sb:

            def shell(command):
                result = sb.run(["/bin/sh", "-c", command])
                assert result.success, result
                return result.stdout.decode()

            yield Workspace(shell, *files)


@contextlib.contextmanager
def gvisor_bindings(repository):
    import gvisor

    with _copy_on_host(repository) as (top, files):
        mounts = [*libraries.gvisor_mounts(), gvisor.Mount.bind(str(top), TOP), gvisor.Mount.tmpfs("/tmp")]
        with gvisor.Sandbox(network="none", mounts=mounts, env=ENV, working_dir=TOP) as sb:
            yield Workspace(lambda command: sb.exec("/bin/sh", "-c", command)[0], *files)


def _archive(fill):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        fill(archive)
    return buffer.getvalue()


def _add(archive, path, text):
    member = tarfile.TarInfo(path)
    member.size, member.mtime = len(data := text.encode()), int(time.time())
    archive.addfile(member, io.BytesIO(data))


def _only_file(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return archive.extractfile(archive.next()).read().decode()


def empty_image(client):
    """Give an empty engine an image of links into /usr, and two settings. Returns its id."""

    def fill(archive):
        for name in "bin", "lib", "lib64":
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, f"usr/{name}"
            archive.addfile(link)
        _add(archive, "etc/passwd", "root:x:0:0::/tmp:/bin/sh\n")
        _add(archive, "etc/gitconfig", "[safe]\ndirectory = *\n")  # An archive keeps the host's owner.

    client.api.import_image_from_data(_archive(fill))
    (image,) = client.images.list()  # It must be there, or llm-sandbox would pull.
    return image.id


def _container_settings():
    return {
        "command": ["sleep", "infinity"],
        "stop_signal": "SIGKILL",  # or a stop waits for ten seconds
        "environment": dict(ENV),
        "network_mode": "none",
        "volumes": [f"{path}:{path}:ro" for path in peers.PROGRAMS],
        "tmpfs": {TOP: "", "/tmp": ""},
    }


@contextlib.contextmanager
def podman(client, image, repository):
    container = client.containers.create(image, **_container_settings())

    def shell(command):
        status, (stdout, stderr) = container.exec_run(["sh", "-c", command], workdir=TOP, demux=True)
        assert status == 0, stderr
        return (stdout or b"").decode()

    def read(path):
        return _only_file(b"".join(container.get_archive(f"{TOP}/{path}")[0]))

    def write(path, text):
        container.put_archive(TOP, _archive(lambda archive: _add(archive, path, text)))

    try:
        container.start()
        container.put_archive(TOP, subprocess.check_output(["tar", "-cC", repository, "."]))
        yield Workspace(shell, read, write)
    finally:
        container.remove(force=True)


@contextlib.contextmanager
def _llm_sandbox(session, repository):
    with session, tempfile.NamedTemporaryFile() as outgoing:

        def shell(command):
            result = session.execute_command(command, workdir=f"{TOP}/shop")
            assert result.exit_code == 0, result
            return result.stdout

        def write(path, text):
            Path(outgoing.name).write_text(text)
            session.copy_to_runtime(outgoing.name, f"{TOP}/shop/{path}")

        os.chmod(outgoing.name, 0o644)
        session.copy_to_runtime(str(repository), f"{TOP}/shop")
        yield Workspace(shell, lambda path: _only_file(session.get_archive(f"{TOP}/shop/{path}")[0]), write)


def llm_sandbox_on_bubblewrap(repository):
    return _llm_sandbox(libraries.llm_sandbox_session(workdir=TOP, env_vars=ENV), repository)


@contextlib.contextmanager
def llm_sandbox_on_podman(client, image, repository):
    from llm_sandbox.docker import SandboxDockerSession

    settings = {"runtime_configs": _container_settings(), "workdir": TOP, "skip_environment_setup": True}
    with _llm_sandbox(SandboxDockerSession(client, image, **settings), repository) as workspace:
        # Here it starts no shell of its own.
        yield workspace._replace(shell=lambda command: workspace.shell(shlex.join(["sh", "-c", command])))
