"""Snapshots with contents of the test's choosing."""

import io

from isolate.snapshots.archive import Manifest, Reader, Writer

PLACES = {"workdir": "/workspace", "home": "/home/sandbox", "tmp": "/tmp", "packages": "/.isolate/packages"}


def packed(*members, manifest=None):
    """Each file holds as many x as its size."""
    file = io.BytesIO()
    writer = Writer(file, manifest or Manifest(PLACES))
    for member in members:
        writer.add(member)
        writer.write(b"x" * member.size)
    writer.finish()
    return file.getvalue()


def unpacked(data):
    return list(Reader(io.BytesIO(data)).members())
