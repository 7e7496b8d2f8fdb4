"""A sandbox's life in three moments, each of which checks that what it gets is right."""

import os
from pathlib import Path

from isolate import Sandbox

MOMENTS = ("start", "call", "close")
OLD, NEW = b"old", bytes(range(256)) * 4096
TARGET = Path("download")


def start(sb):
    sb.__enter__()


def call(sb):
    """A call that died with its sandbox is an `ExecutionError` here."""
    TARGET.write_bytes(OLD)
    assert sb.run("len(big)", variables={"big": NEW}).check().value == len(NEW)
    assert sb.shell("tee file", input=NEW).check().stdout_bytes == NEW
    sb.files.download("file", TARGET)
    assert TARGET.read_bytes() == NEW


def close(sb):
    sb.close()


def live(sb, moment, point):
    """Go through all three, with `point` around one."""
    for step in start, call, close:
        if step.__name__ == moment:
            with point:
                step(sb)
        else:
            step(sb)


def assert_no_file_is_half_written(*, may_have_draft=False):
    for draft in set(os.listdir()) - {TARGET.name}:
        # Only a kill between the two last steps, the link and the rename, leaves one.
        assert may_have_draft, draft
        assert Path(draft).read_bytes() == NEW
        os.unlink(draft)
    # It is empty if the scene's own write was struck.
    assert not TARGET.exists() or TARGET.read_bytes() in (b"", OLD, NEW)


def assert_another_works(backend):
    with Sandbox(backend) as sb:
        assert sb.run("6 * 7").value == 42
