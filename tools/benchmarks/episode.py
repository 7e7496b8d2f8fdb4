"""An AI agent's whole episode, from the start to the close, at each depth and beside that depth's peers.

Firecracker is left out, since the lab only emulates it.
"""

import contextlib
import functools
import os
import tempfile
from pathlib import Path
from unittest import mock

from isolate.backends import Container
from tests.support import engines

from . import episode_script, episode_sides
from .measure import Row, benchmark, timed

NO_SANDBOX = "no sandbox"
PEERS = {
    "landlock": ["sandlock"],
    "process": ["llm-sandbox on bubblewrap"],
    "container": ["Podman's API", "llm-sandbox on Podman"],
    "gvisor": ["gVisor's bindings"],
}
ROUNDS = 10


@contextlib.contextmanager
def sides():
    """Yield each side by name, with the number of rounds from one of its turns to the next."""
    import docker

    with engines.running("podman") as engine, contextlib.closing(docker.DockerClient(engine.url)) as client:
        on_podman = client, episode_sides.empty_image(client)
        yield {
            NO_SANDBOX: (episode_sides.no_sandbox, 1),
            "process": (functools.partial(episode_sides.ours, "process"), 1),
            "llm-sandbox on bubblewrap": (episode_sides.llm_sandbox_on_bubblewrap, 2),
            "landlock": (functools.partial(episode_sides.ours, "landlock"), 2),
            "sandlock": (episode_sides.sandlock, 2),
            "container": (functools.partial(episode_sides.ours, Container(engine=engine.url)), 2),
            "Podman's API": (functools.partial(episode_sides.podman, *on_podman), 5),
            "llm-sandbox on Podman": (functools.partial(episode_sides.llm_sandbox_on_podman, *on_podman), 5),
            "gvisor": (functools.partial(episode_sides.ours, "gvisor"), 4),
            "gVisor's bindings": (episode_sides.gvisor_bindings, 4),
        }


@contextlib.contextmanager
def repository_in_memory():
    """Temporary files go there too. isolate keeps a copy in memory, so no peer should wait for a disk."""
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        mock.patch.dict(os.environ, TMPDIR=folder),
        mock.patch.object(tempfile, "tempdir", folder),
    ):
        yield episode_script.make_repository(Path(folder, "shop"))


def _episode(side, repository):
    with side(repository) as workspace:
        episode_script.play(workspace)


@benchmark
def episode():
    with repository_in_memory() as repository, sides() as chosen:
        times = {name: [] for name in chosen}
        for side, _ in chosen.values():
            with side(repository) as workspace:  # one-off costs, such as imports and the fork server
                workspace.shell("true")
        for number in range(ROUNDS):
            for name, (side, step) in chosen.items():
                if number % step == 0:
                    times[name] += timed(functools.partial(_episode, side, repository), 1)
    for backend, peers in PEERS.items():
        work, target = f"`{backend}`: an episode", 1.15 if backend == "process" else None
        yield Row(work, times[backend], NO_SANDBOX, times[NO_SANDBOX], target)
        yield from (Row(work, times[backend], peer, times[peer], 1) for peer in peers)
