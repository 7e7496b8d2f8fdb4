"""What a cached image adds to a start."""

import contextlib
import functools
import os
import tempfile
from unittest import mock

from isolate import Sandbox
from isolate.images import inventory
from tests.support import images

from . import peers
from .measure import Row, benchmark, in_turns


@benchmark
def start_image():
    image = images.archive("python")

    def command(**arguments):
        with Sandbox("process", **arguments) as sandbox:
            sandbox.exec(["true"]).check()

    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, ISOLATE_CACHE=cache):
        ours, theirs = in_turns(lambda: command(image=image), command, count=200)
        yield Row("`process`, cached image: open, `exec`, close", ours, "no image", theirs, 1.2)
        works = [lambda given=given: peers.open_run_close("process", image=given) for given in (image, None)]
        ours, theirs = in_turns(*works, count=200, turns=1)
        yield Row("`process`, cached image: open, `run`, close", ours, "no image", theirs, 2)


@benchmark
def start_as_built():
    """The larger image is there once root has run `tools.compat.computer`."""
    from tools.compat import computer

    def command(**arguments):
        with Sandbox("process", **arguments) as sandbox:
            sandbox.exec(["true"]).check()

    archives = {"a small image": images.archive("python")}
    with contextlib.suppress(PermissionError):
        archives["Debian with PostgreSQL"] = computer.archive()
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, ISOLATE_CACHE=cache):
        try:
            for name, image in archives.items():
                start = functools.partial(command, image=image, as_built=True)
                ours, theirs = in_turns(start, command, count=100)
                yield Row(
                    f"`process`, `as_built`, {name}: open, `exec`, close", ours, "no image", theirs, 1.5
                )
        finally:
            inventory.prune()
