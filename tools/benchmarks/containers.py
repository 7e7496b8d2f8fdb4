"""The container backend on each engine, against that engine's own run."""

import sys

from isolate.backends import Container
from tests.support import engines

from . import peers
from .calls import warm_run
from .measure import Row, benchmark, in_turns


def bare_container(api):
    """Run this interpreter through the same API, with the least that works, and remove the container."""
    (image,) = api.images(quiet=True)  # the one of links and mount points, which a sandbox has left
    shown = ["/usr", *(path for path in {sys.prefix, sys.base_prefix} if not path.startswith("/usr"))]
    settings = api.create_host_config(binds=[f"{path}:{path}:ro" for path in shown], network_mode="none")
    container = api.create_container(image, [sys.executable, "-c", peers.CODE], host_config=settings)
    output = api.attach(container, stream=True)
    api.start(container)
    assert b"".join(output) == b"42\n"
    api.remove_container(container, force=True)


@benchmark
def containers():
    for kind in engines.KINDS:
        with engines.running(kind) as engine, engine.client() as api:
            backend, label = Container(engine=engine.url), f"container` on `{kind}"
            works = (lambda: peers.open_run_close(backend), lambda: bare_container(api))  # noqa: B023
            ours, theirs = in_turns(*works, count=30, turns=30)
            yield Row(f"`{label}`: open, run, close", ours, "the engine's own run", theirs, 1.5)
            yield warm_run(backend, label, 1 / 4)
