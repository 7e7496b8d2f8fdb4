"""Builds beside rootless buildah, and a start from the built image beside `podman run`."""

import itertools
import os
import subprocess
import sys
import tempfile
from unittest import mock

import isolate
from isolate.images import build_cache, inventory, oci_archive, tag
from tests.support import engines, images
from tools.compat import buildah as peer

from .measure import Row, benchmark, in_turns

# A new ROUND makes every step new to both caches, as in a first build. The base is there already.
DOCKERFILE = """FROM base AS tools
ARG ROUND
RUN echo $ROUND > /round
WORKDIR /src
COPY app app
RUN python3 -m compileall -q app

FROM base
ARG ROUND
RUN mkdir /data && for n in $(seq 200); do echo $ROUND $n > /data/$n; done
WORKDIR /app
COPY --from=tools /src/app .
COPY task.txt /task/
RUN chmod -R a+rX /app /data
ENV TASK=/task/task.txt
CMD ["python3", "-c", "print(6 * 7)"]
"""


def write_context(folder):
    (folder / "app").mkdir(parents=True)
    for number in range(100):
        (folder / f"app/module{number}.py").write_text(f"def f{number}(x):\n    return x + {number}\n" * 50)
    (folder / "task.txt").write_text("a task\n")
    (folder / "Dockerfile").write_text(DOCKERFILE)
    return folder


@benchmark
def builds():
    with (
        peer.with_images(base="python") as buildah,
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, ISOLATE_CACHE=cache),
    ):
        context, rounds = write_context(buildah.home / "context"), itertools.count(1)

        def ours(round):
            """As a command, like the peer, so its time includes starting Python."""
            argv = [sys.executable, "-m", "isolate", "build", "-q", "-t", "app", f"--build-arg=ROUND={round}"]
            return subprocess.check_output([*argv, context], text=True).strip()

        def call(round):
            return isolate.build(context, args={"ROUND": str(round)}, tag="app", on_progress=None)

        def theirs(round):
            return peer.build(buildah, context, f"--build-arg=ROUND={round}")

        def again(work):
            """A step that ran again would give files new times, and the image a new id."""
            first = work(0)

            def cached():
                assert work(0) == first, "the build was not cached"

            return cached

        try:
            tag(images.archive("python"), "base")
            # Buildah finds a step by the image's history, which a test image lacks until it is committed.
            container = buildah("from", "--pull=never", "base")
            buildah("commit", "--quiet", "--rm", "--squash", "--format=docker", container, "localhost/base")
            # First, since each image in its store slows buildah's search.
            cached = in_turns(*map(again, (call, ours, theirs)), count=5)
            yield Row("`isolate.build`, cached", cached[0], "buildah", cached[2], 1 / 5)
            yield Row("`isolate build`, cached", cached[1], "buildah", cached[2], 1 / 5)
            anew = (lambda work=work: work(next(rounds)) for work in (call, ours, theirs))
            cold = in_turns(*anew, count=3, turns=3)
            yield Row("`isolate.build`, cold: 2 stages, 3 `RUN`s", cold[0], "buildah", cold[2], 0.8)
            yield Row("`isolate build`, cold", cold[1], "buildah", cold[2], 0.8)
            yield start_of_a_sample()
        finally:
            inventory.prune()
            build_cache.BuildCache().prune()


def start_of_a_sample():
    with engines.home() as home:

        def podman(*arguments):
            return subprocess.check_output(home.command("podman", *arguments), env=home.env, text=True)

        def ours():
            with isolate.Sandbox("process", image="app", as_built=True) as sandbox:
                assert sandbox.exec(["cat", "/task/task.txt"]).stdout == "a task\n"

        def theirs():
            assert podman("run", "--rm", "--network=none", image, "cat", "/task/task.txt") == "a task\n"

        oci_archive.export("app", home.path / "app.tar")
        podman("load", "--quiet", "--input=app.tar")
        image = podman("images", "--quiet").strip()
        times = in_turns(ours, theirs, count=20)
        return Row("`process`, a built image: open, `exec`, close", times[0], "`podman run`", times[1], 1 / 3)
