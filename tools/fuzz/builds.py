"""Checks for what a build reads, which `targets` registers."""

import contextlib
import io

from isolate import UnsupportedError
from isolate.builder import archives as added
from isolate.builder import syntax
from isolate.builder.config import Config
from isolate.builder.variables import Expander
from isolate.formats import gitignore, reading
from isolate.formats.dockerfile import parse
from isolate.formats.dockerignore import Ignored
from isolate.formats.place import UnreadableError
from isolate.images import manifests
from isolate.images.image import Defect
from tests.builder.cases import CASES
from tests.support import archives

DOCKERFILES = [
    CASES[name] for name in ("metadata", "expansions", "healthcheck", "bind mounts", "heredoc input")
]
PATTERNS = ["# comment\n**/*.o\n/logs\n!logs/keep.log\n[^a-c]?\\*\n"]
ARCHIVES = [
    archives.tar(archives.file("a/b", b"c"), archives.hardlink("d", "a/b"), archives.symlink("e", "/"))
]


def dockerfile(data):
    with contextlib.suppress(UnreadableError, UnsupportedError):
        found = parse(reading.read_stream(io.BytesIO(data), "Dockerfile"), "Dockerfile")
        syntax.check(found)
        for stage in found.stages:
            config = Config(None, stage.start.place)
            for instruction in (stage.start, *stage.instructions):
                expand = Expander(config.env, found.escape, instruction.place)
                syntax.check_supported(instruction, expand)
                config.take(instruction, expand)
            assert manifests.of_build(config.document([])).env == config.env


def dockerignore(data):
    with contextlib.suppress(UnreadableError):
        ignored = Ignored.parse(data.decode(errors="replace"), ".dockerignore")
        assert "/" not in ignored
        assert not ignored.with_all_beneath("logs") or "logs/keep.log" in ignored


def ignore_lines(data):
    try:
        is_ignored = gitignore.matcher(data.decode(errors="replace").splitlines())
    except ValueError:
        return
    assert not is_ignored("/")
    assert not is_ignored("logs/") or is_ignored("logs/keep.log")


def added_archive(data):
    with contextlib.suppress(Defect):
        for item in added.unpacked(io.BytesIO(data)) or ():
            assert ".." not in item.path.split("/")
            assert sum(map(len, item.content())) == item.size


SEEDS = {dockerfile: DOCKERFILES, dockerignore: PATTERNS, ignore_lines: PATTERNS, added_archive: ARCHIVES}
