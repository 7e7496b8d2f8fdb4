"""The host's side of a download, fed what a hostile agent could send."""

import contextlib
import errno
import os
import resource
import struct
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isolate.shared import Violation, fingerprints, frames, plain, trees
from isolate.shared.unpacking import Unpacker
from tests import census
from tests.host import contents, plant

CLOSE = frames.pack(frames.CLOSE)


def entry(kind, *names, **more):
    record = {"names": names, "kind": kind, "mode": 0o644, "modified": 0, "target": "", **more}
    return frames.pack(frames.MESSAGE, payload=plain.encode(record))


def file(*names, data=b"guest", **more):
    return entry("file", *names, **more) + frames.pack(frames.DATA, payload=data) + frames.pack(frames.END)


TOP = entry("directory")


def unpack(top, *chunks, **caps):
    with contextlib.closing(Unpacker(str(top), tempfile.gettempdir(), on_host=True, **caps)) as unpacker:
        for chunk in chunks:
            unpacker.feed(chunk)
        unpacker.finish()
    return unpacker


@pytest.fixture
def out(tmp_path):
    """A destination, beside a canary that has to stay as it is. No descriptor may be left open either."""
    plant(tmp_path, {"canary/file": "host"})
    descriptors = census.descriptors()
    yield plant(tmp_path / "out", {})
    assert sorted(os.listdir(tmp_path)) == ["canary", "out"]
    assert contents(tmp_path / "canary") == {"file": "host"}
    assert census.descriptors() <= descriptors


def test_a_tree_survives_being_fed_a_byte_at_a_time(out):
    source = plant(out / "source", {"a/b/file": "text", "a/skipped/file": "", "z": ""})
    os.utime(source / "z", (-5, -5))
    stream = b"".join(trees.pack(str(source), {"a/skipped"}))
    assert unpack(out / "copy", *(stream[at : at + 1] for at in range(len(stream)))).complete
    assert contents(out / "copy") == {"a/b/file": "text", "z": ""}
    assert (out / "copy/z").stat().st_mtime == -5


@pytest.mark.parametrize(
    "stream",
    [
        *(TOP + file(name) for name in ("..", ".", "", "../canary/file", "/absolute", "a\0", "\ud800", 1)),
        TOP + file("..", "canary", "file"),
        TOP + file("unannounced", "file"),
        TOP + entry("link", "link", target=".") + file("link", "file"),
        TOP + TOP,
        TOP + frames.pack(frames.DATA, payload=b"x"),
        TOP + frames.pack(frames.PING),
        TOP + entry("file", "unfinished") + CLOSE,
        TOP + entry("file", "a", mode="644"),
        TOP + CLOSE + file("late"),
        TOP + b"".join(entry("directory", *["d"] * depth) for depth in range(1, trees.MAX_DEPTH + 2)),
        TOP + b"\xff" * 20,
        entry("link", target="../canary"),
        file("not the top"),
        CLOSE,
    ],
    ids=lambda stream: "",
)
def test_a_malformed_stream_is_a_violation(out, stream):
    with pytest.raises(Violation):
        unpack(out, stream)
    assert contents(out) == {}


def test_a_single_file_cannot_bring_siblings(out):
    with pytest.raises(OSError, match="too many entries"):
        unpack(out / "file", file() + file("sibling"))
    assert contents(out) == {}


def test_devices_outward_links_and_set_id_bits_are_dropped(out):
    targets = ["/etc", "..", "./../canary", "in/..", "", "a\0"]
    links = [entry("link", str(number), target=target) for number, target in enumerate(targets)]
    odd = file("file", mode=0o6755, modified=10**30) + entry("directory", "dir", mode=0o7000)
    unpacker = unpack(out, TOP, *links, entry("device", "null"), odd, entry("link", "in", target="."), CLOSE)
    assert unpacker.left_out == [*"012345", "null"]
    assert sorted(os.listdir(out)) == ["dir", "file", "in"]
    assert not ((out / "file").stat().st_mode | (out / "dir").stat().st_mode) & 0o7000


def test_links_that_are_already_there_are_not_written_through(out):
    (out / "directory").symlink_to("../canary")
    (out / "file").symlink_to("../canary/file")
    os.link(out.parent / "canary/file", out / "hard")
    os.mkfifo(out / "fifo")
    unpack(out, TOP, file("file"), file("hard"), file("fifo"))
    assert contents(out) == dict.fromkeys(("file", "hard", "fifo"), "guest")
    for top, stream in ((out, TOP + entry("directory", "directory")), (out / "directory/file", file())):
        with pytest.raises(NotADirectoryError):
            unpack(top, stream)
    with pytest.raises(NotADirectoryError):
        list(trees.pack(str(out / "directory/file")))
    assert fingerprints.survey(str(out / "directory")) == {}


@pytest.mark.parametrize("caps", [{"max_bytes": 9}, {"max_entries": 2}])
def test_caps(out, caps):
    with pytest.raises(OSError, match=f"Errno {errno.EFBIG}"):
        unpack(out, TOP, file("a"), file("b"), **caps)
    assert os.listdir(out) == []


_NAMES = st.lists(st.sampled_from("ab"), min_size=1, max_size=2)
_TARGETS = st.lists(st.sampled_from(["a", "b", "..", "."]), min_size=1, max_size=4).map("/".join)
_ENTRIES = st.one_of(
    _NAMES.map(lambda names: file(*names)),
    _NAMES.map(lambda names: entry("directory", *names)),
    st.builds(lambda names, target: entry("link", *names, target=target), _NAMES, _TARGETS),
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(_ENTRIES, max_size=8))
def test_no_series_of_downloads_leaves_anything_that_leads_outside(entries):
    with tempfile.TemporaryDirectory() as parent:
        top = Path(parent).resolve() / "a"
        for start in range(len(entries)):
            with contextlib.suppress(Violation, OSError):
                unpack(top, TOP, *entries[start:])
        assert set(os.listdir(parent)) <= {"a"}
        assert all(Path(os.path.realpath(path)).is_relative_to(top) for path in top.rglob("*"))


@pytest.mark.parametrize("step", [1, -1])
def test_no_hard_link_leads_into_what_the_sender_can_write(out, step):
    parts = [file("a", group=1), entry("directory", "rw") + file("rw", "b", group=1)]
    unpack(out, TOP, *parts[::step], file("z", group=1), CLOSE, shared=[f"{out}/rw"])
    assert contents(out) == dict.fromkeys(("a", "rw/b", "z"), "guest")
    assert (out / "rw/b").stat().st_nlink == 1
    assert (out / "a").samefile(out / "z")


def test_a_file_that_was_there_gains_no_name(out):
    unpack(out, TOP, file("old"), CLOSE)
    before = (out / "old").stat()
    unpack(
        out, TOP, file("old", group=1, mode=before.st_mode), file("new", group=1, mode=before.st_mode), CLOSE
    )
    after = (out / "old").stat()
    assert (after.st_ino, after.st_nlink, (out / "new").read_text()) == (before.st_ino, 1, "guest")


def test_a_first_name_that_is_swapped_meanwhile_is_not_linked(out):
    def chunks():
        yield TOP + file("a", group=1)
        (draft,) = out.iterdir()
        plant(out, {"other": "host"})
        (out / "other").rename(draft)
        yield file("b", group=1) + CLOSE

    with contextlib.closing(Unpacker(str(out), tempfile.gettempdir(), on_host=True)) as unpacker:
        for chunk in chunks():
            unpacker.feed(chunk)
        unpacker.finish()
    assert (out / "b").read_text() == "guest"


def test_drafts_are_removed_when_no_descriptor_is_left(out):
    plant(out, {"inner/old": "host"})
    unpacker = Unpacker(str(out), tempfile.gettempdir(), on_host=True)
    unpacker.feed(TOP + file("new") + entry("directory", "inner") + file("inner", "old") + CLOSE)
    assert len(list(out.rglob(".isolate-*"))) == 2
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(OSError, match="Too many open files"), contextlib.closing(unpacker):
            unpacker.finish()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(path.name for path in out.rglob("*")) == ["inner", "old"]
    assert (out / "inner/old").read_text() == "host"


@pytest.mark.parametrize("group", [0, 1])
def test_a_replaced_file_does_not_get_its_directorys_default_acl(out, group):
    (plant(out, {"old": "host"}) / "old").chmod(0o644)
    # The owner, user 4321, the group, the mask and others.
    rights = [(1, 6, -1), (2, 4, 4321), (4, 4, -1), (16, 4, -1), (32, 4, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *right) for right in rights)
    try:
        os.setxattr(out, "system.posix_acl_default", acl)
    except OSError as error:
        pytest.skip(f"this file system takes no ACL: {error}")
    unpack(out, TOP, file("new", group=group), file("old", group=group), CLOSE)
    assert (out / "old").read_text() == "guest"
    assert "system.posix_acl_access" in os.listxattr(out / "new")
    assert "system.posix_acl_access" not in os.listxattr(out / "old")
