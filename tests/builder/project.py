"""Fixtures: an image cache in which `base` is BusyBox, and a context to build in."""

import pytest

import isolate
from isolate.images import build_cache, oci_archive, tag
from tests.support import built, images

from . import cases, trees


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    with (
        pytest.MonkeyPatch.context() as patch,
        built.cache(tmp_path_factory.mktemp("cache"), patch) as folder,
    ):
        tag(images.archive("busybox"), "base")
        yield folder
        build_cache.BuildCache().prune()


class Project:
    def __init__(self, folder):
        self.context, self.archive = cases.write_context(folder / "context"), folder / "image.tar"
        self.backend, self.lines = None, []

    def write(self, text):
        (self.context / "Dockerfile").write_bytes(text.encode() if isinstance(text, str) else text)
        return self.context

    def build(self, text, **arguments):
        """`lines` then has its progress."""
        self.lines = []
        return isolate.build(
            self.write(text), backend=self.backend, on_progress=self.lines.append, **arguments
        )

    def read(self, image):
        oci_archive.export(image, self.archive)
        return trees.read_archive(self.archive)

    def changes(self, text, **arguments):
        """What the image has that `base` has not, with `None` for what it has lost."""
        files, before = self.read(self.build(text, **arguments))[0], self.read("base")[0]
        return {path: files.get(path) for path in files | before if files.get(path) != before.get(path)}

    @property
    def cached(self):
        """The numbers of the steps that the last build found in the cache."""
        pairs = zip(self.lines, self.lines[1:], strict=False)
        return [
            int(title.partition("/")[0].split()[-1].strip("[")) for title, line in pairs if line == "  cached"
        ]


@pytest.fixture
def project(cache, tmp_path):
    return Project(tmp_path)


def file(content, mode=0o644, uid=0, gid=0):
    return "file", uid, gid, mode, content


def directory(mode=0o755, uid=0, gid=0):
    return "directory", uid, gid, mode, ""
