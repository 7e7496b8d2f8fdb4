import os
import stat
import tarfile

import pytest

from isolate import PolicyError
from isolate.images import resolve
from tests.support import archives
from tests.support.archives import directory, entry, file, hardlink, symlink


def listing(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


def mode(path):
    return stat.S_IMODE(path.lstat().st_mode)


@pytest.fixture
def canary(tmp_path):
    """A directory outside the cache, which has to stay exactly as it is."""
    folder = tmp_path / "outside"
    folder.mkdir()
    (folder / "canary").write_text("alive")

    def state():
        return [(path, path.lstat().st_ctime_ns) for path in (folder, *folder.iterdir())]

    before = state()
    yield folder
    assert state() == before
    assert (folder / "canary").read_text() == "alive"


def test_whiteouts_remove_files_and_trees(unpack):
    root = unpack(
        [file("a"), file("b"), file("tree/deep/c")],
        [file(".wh.a"), file(".wh.tree"), file(".wh.absent"), file("absent/.wh.x"), file("b/.wh.x")],
    )
    assert listing(root) == ["b"]


@pytest.mark.parametrize("position", [0, 1, 2])
def test_an_opaque_directory_keeps_only_its_own_layer(unpack, position):
    upper = [file("d/new"), file("d/sub/new")]
    upper.insert(position, file("d/.wh..wh..opq"))
    root = unpack([file("d/old"), file("d/sub/old"), file("kept")], upper)
    assert listing(root) == ["d", "d/new", "d/sub", "d/sub/new", "kept"]


def test_a_whiteout_spares_its_own_layer(unpack):
    assert (unpack([file("a", b"old")], [file("a", b"new"), file(".wh.a")]) / "a").read_text() == "new"


def test_an_entry_replaces_one_of_another_kind(unpack):
    root = unpack(
        [file("a/x"), file("b"), file("real/x"), symlink("c", "real"), file("d/x")],
        [file("a"), directory("b"), directory("c"), file("c/.wh..wh..opq"), directory("d", 0o750)],
    )
    assert listing(root) == ["a", "b", "c", "d", "d/x", "real", "real/x"]
    assert [(root / name).is_dir() for name in "abc"] == [False, True, True]
    assert mode(root / "d") == 0o750


def test_hard_links_share_a_file_until_one_is_replaced(unpack):
    root = unpack([file("a", b"old"), hardlink("b", "a")], [hardlink("c", "/a"), file("a", b"new")])
    assert (root / "b").samefile(root / "c")
    assert [(root / name).read_text() for name in "abc"] == ["new", "old", "old"]


@pytest.mark.parametrize("target", ["/usr/lib", "../usr/lib", "../../../../usr/./lib", "../alias/../lib"])
def test_links_in_parents_resolve_inside_the_root(unpack, target):
    root = unpack(
        [directory("usr/lib"), symlink("alias", "usr/lib"), symlink("opt/lib", target)], [file("opt/lib/x")]
    )
    assert os.readlink(root / "opt/lib") == target
    assert listing(root / "usr") == ["lib", "lib/x"]


def test_modes_owners_and_times(unpack):
    foreign = file("foreign", mode=0o640)
    foreign[0].uid = foreign[0].gid = 4321
    entries = [file("setid", mode=0o6755), directory("shut", 0), file("shut/x", mode=0), foreign]
    umask = os.umask(0o077)
    try:
        root = unpack([*entries, directory("tmp", 0o3777), file("implied/x")])
    finally:
        os.umask(umask)
    modes = {".": 0o755, "setid": 0o755, "shut": 0o700, "shut/x": 0o400, "tmp": 0o1777, "implied": 0o755}
    assert {name: mode(root / name) for name in modes} == modes
    assert (root / "foreign").stat().st_uid == os.geteuid()
    assert (root / "shut").stat().st_mtime == (root / "shut/x").stat().st_mtime == archives.MTIME


def test_devices_and_extended_attributes_are_left_out(unpack):
    marked = directory("d")
    marked[0].pax_headers = {"SCHILY.xattr.user.overlay.opaque": "y"}
    special = [entry("c", tarfile.CHRTYPE), entry("b", tarfile.BLKTYPE), entry("p", tarfile.FIFOTYPE)]
    root = unpack([file("c")], [*special, hardlink("again", "c"), marked])
    assert listing(root) == ["d"]
    assert "user.overlay.opaque" not in os.listxattr(root / "d")


@pytest.mark.parametrize("climb", ["", "../" * 30])
def test_a_link_to_the_outside_leads_inside(unpack, canary, climb):
    root = unpack(
        [symlink("out", f"{climb}{canary}")],
        [file("out/.wh.canary"), file("out/.wh..wh..opq"), file("out/canary", b"inside")],
    )
    assert (root / canary.relative_to("/") / "canary").read_text() == "inside"


def test_a_link_is_replaced_and_never_written_through(unpack, canary):
    root = unpack(
        [symlink("f", canary / "canary"), symlink("d", canary), symlink("w", canary)],
        [hardlink("h", "f"), file("f", b"inside"), directory("d", 0o777), file(".wh.w")],
    )
    assert [(root / name).is_symlink() for name in "hfdw"] == [True, False, False, False]


def test_an_absolute_name_is_beneath_the_root(unpack, canary):
    assert (unpack([file(f"{canary}/canary")]) / canary.relative_to("/") / "canary").exists()


def test_entries_that_aim_outside_are_refused(unpack, refused, canary):
    for layer in (
        [file(f"{'../' * 30}{canary}/canary")],
        [hardlink("h", f"{'../' * 30}{canary}/canary")],
        [hardlink("h", canary / "canary")],
        [symlink("out", canary), hardlink("h", "out/canary")],
        [symlink(".", canary)],
        [file(".wh...")],
    ):
        with refused(PolicyError, "unsafe path|cannot be made|replaces the root|names no file"):
            unpack(layer)


@pytest.mark.parametrize(
    "layer",
    [
        [symlink("loop", "loop"), file("loop/x")],
        [file("a"), file("a/b")],
        [file("d/" * 200 + "x")],
        [file("n" * 300)],
        [directory("d"), hardlink("h", "d")],
    ],
)
def test_impossible_entries_are_refused(unpack, refused, layer):
    with refused(PolicyError, "cannot be made"):
        unpack(layer)


def test_expansion_is_bounded(unpack, refused, monkeypatch):
    monkeypatch.setenv("ISOLATE_IMAGE_MAX_SIZE", "1MiB")
    unpack([file("a", bytes(600_000))])
    with refused(PolicyError, "expands to more than 1048576 bytes.*ISOLATE_IMAGE_MAX_SIZE"):
        unpack([file("a", bytes(600_000))], [file("b", bytes(600_000))])
    with refused(PolicyError, "more than 64 entries"):
        unpack([file("d/" * 70 + "x")])


def test_the_holes_of_a_sparse_file_count(unpack, refused, monkeypatch):
    sparse = file("sparse", b"x")
    sparse[0].pax_headers = {"GNU.sparse.map": "5,1", "GNU.sparse.size": "2000000"}
    assert (unpack([sparse]) / "sparse").read_bytes() == bytes(5) + b"x" + bytes(1_999_994)
    monkeypatch.setenv("ISOLATE_IMAGE_MAX_SIZE", "1MiB")
    with refused(PolicyError, "expands to more than"):
        unpack([sparse, file("other")])


def test_a_huge_header_is_refused(unpack, refused):
    huge = file("b")
    huge[0].pax_headers = {"comment": "x" * (2 << 20)}
    with refused(PolicyError, "oversized header"):
        unpack([file("a"), huge])


def test_a_bad_header_is_not_taken_for_the_end(pack, cleanup, refused):
    layer = bytearray(archives.tar(file("a"), file("b")))
    layer[512] ^= 1
    with refused(PolicyError, "invalid header"):
        resolve(pack(archives.oci_files([bytes(layer)])), cleanup)
