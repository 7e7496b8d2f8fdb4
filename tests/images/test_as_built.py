"""What `as_built` keeps in the cache, and the images and hosts that it refuses."""

import os
import pickle
import shutil
import stat
from contextlib import ExitStack
from pathlib import Path

import attrs
import pytest

from isolate import BackendUnavailableError, Policy, PolicyError, Sandbox, SandboxError, UnsupportedError
from isolate.images import inventory, originals, resolve, store
from isolate.images.store import OwnedTrees, Store
from isolate.linux.idmap import IdMap, Ids
from isolate.plan import Plan
from tests.backends import require
from tests.support import archives
from tests.support.built import owned

from .test_cache import saying
from .test_registry import unique

PASSWD = archives.file("etc/passwd", b"ann:x:7:8::/home/ann/:/bin/sh\r\nbroken\n")
GROUP = archives.file("etc/group", b"ann:x:8:\nmore:x:9:bob,ann\n")


@pytest.fixture
def image(pack):
    return lambda *entries, **config: pack(archives.oci_files([archives.tar(*entries)], config=config))


@pytest.fixture
def planned(image, cleanup):
    def plan(*entries, **config):
        return Plan.of("id", Policy(as_built=True), str(image(*entries, **config))).unpacked(cleanup)

    return plan


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        (None, (0, 0, (), "/")),
        ("ann", (7, 8, (9,), "/home/ann")),
        ("7", (7, 8, (9,), "/home/ann")),
        ("ann:more", (7, 9, (), "/home/ann")),
        ("99", (99, 0, (), "/")),
        ("99:98", (99, 98, (), "/")),
        ("root", (0, 0, (), "/")),
    ],
)
def test_the_user_is_found_as_an_engine_finds_it(planned, user, expected):
    built = planned(PASSWD, GROUP, User=user).built
    assert (built.uid, built.gid, built.groups, built.home) == expected


@pytest.mark.parametrize(
    ("config", "match"),
    [
        ({"User": "bob"}, "USER needs 'bob'"),
        ({"User": "ann:absent"}, "USER needs 'absent'"),
        ({"User": "-1"}, "USER needs '-1'"),
        ({"User": 5}, "User is malformed"),
        ({"Cmd": [None]}, "Cmd is malformed"),
        ({"WorkingDir": "/loop"}, "loop of links"),
        ({"WorkingDir": "/proc/1"}, "the sandbox's own"),
    ],
)
def test_bad_settings_are_refused_only_where_they_would_be_used(planned, image, cleanup, config, match):
    entries = PASSWD, GROUP, archives.symlink("loop", "loop")
    assert Plan.of("id", Policy(), str(image(*entries, **config))).unpacked(cleanup).image_root
    with pytest.raises(PolicyError, match=match):
        planned(*entries, **config)


def test_links_in_the_image_never_lead_to_the_hosts_files(planned, tmp_path):
    (tmp_path / "passwd").write_text("ann:x:7:8::/:/bin/sh\n")
    assert planned(archives.symlink("up", "../../.."), WorkingDir="up/srv").policy.workdir == "/srv"
    with pytest.raises(PolicyError, match="USER needs 'ann'"):
        planned(archives.symlink("etc", tmp_path), User="ann")


def test_a_later_layer_decides_a_files_owner(pack, cleanup):
    first = archives.tar(owned(archives.file("a", mode=0o4755), 5), owned(archives.directory("d"), 5))
    second = archives.tar(archives.file("a"), archives.file(".wh.d"), owned(archives.file("e/f"), 6, 7))
    root = resolve(pack(archives.oci_files([first, second])), cleanup).root
    assert originals.attributes(str(root)) == {"/e/f": (6, 7, 0o644, "")}


def as_an_earlier_release_cached(reference, cleanup):
    image = resolve(reference, cleanup)
    for name in originals.ATTRIBUTES, originals.SETTINGS:
        image.root.with_name(name).unlink()
    return image


def unpacked(reference, cleanup):
    return Plan.of("id", Policy(as_built=True), str(reference)).unpacked(cleanup)


def test_an_image_that_an_earlier_release_cached_is_read_again(image, cleanup):
    path = image(owned(archives.file("a"), 5), User="5")
    root = as_an_earlier_release_cached(path, cleanup).root
    plan = unpacked(path, cleanup)
    assert (plan.image_root, plan.user) == (str(root), (5, 0))


def test_reading_again_never_follows_a_tag_that_has_moved(registry, pack, cleanup, refused):
    first = pack(unique())
    reference = registry.push(first, "as-built:1")
    old = as_an_earlier_release_cached(reference, cleanup)
    registry.push(pack(unique()), "as-built:1")
    with refused(PolicyError, f"(?s)as_built: .*another image.*`isolate images pull {reference}`"):
        unpacked(reference, cleanup)
    registry.push(first, "as-built:1")
    assert unpacked(reference, cleanup).image_root == str(old.root)


def test_reading_again_asks_an_engine_for_the_same_image(engine, pack, cleanup, monkeypatch):
    monkeypatch.setenv("ISOLATE_ENGINE", engine.url)
    engine.load(pack(saying("as built")), "localhost/as-built:1")
    old = as_an_earlier_release_cached("localhost/as-built:1", cleanup)
    engine.load(pack(saying("as rebuilt")), "localhost/as-built:1")
    assert unpacked("localhost/as-built:1", cleanup).image_root == str(old.root)
    assert resolve("localhost/as-built:1", cleanup) == old


def test_the_tree_with_owners_is_private_and_is_pruned(image):
    require("process")
    path = image(owned(archives.directory("d", 0o700), 5), owned(archives.file("d/a", b"text", 0o6755), 5))
    with Sandbox("process", image=path, as_built=True) as sb:
        assert sb.files.read_text("/d/a") == "text"
    (digits,) = Store().contents("sha256")
    directory = Store().directory(f"sha256:{digits}")
    (name,) = OwnedTrees().contents("sha256")
    tree = OwnedTrees().directory(f"sha256:{name}")
    assert stat.S_IMODE(os.stat(tree).st_mode) == 0o700
    assert os.stat(f"{tree}/root/d").st_uid not in (0, 5, os.geteuid())
    assert stat.S_IMODE(os.stat(f"{directory}/root/d/a").st_mode) == 0o755
    assert len(inventory.prune()[0]) == 1
    assert Store().contents("sha256") == Store().contents("work") == []
    assert OwnedTrees().contents("sha256") == OwnedTrees().contents("work") == []


def test_the_tree_with_owners_goes_after_an_earlier_release_has_pruned_its_image(image):
    require("process")
    path = image(owned(archives.directory("d", 0o700), 5), archives.file("d/a"))
    with Sandbox("process", image=path, as_built=True) as sb:
        sb.files.write_text("/b", "")
        inventory.prune()
        assert sb.files.read_text("/d/a") == ""
        assert len(OwnedTrees().contents("sha256")) == 1
    assert {file.lstat().st_uid for file in Path(Store().path).rglob("*")} == {os.geteuid()}
    shutil.rmtree(Store().path)
    inventory.prune()
    assert OwnedTrees().contents("sha256") == OwnedTrees().contents("work") == []


@pytest.mark.parametrize("place", ["v1/work/stuck", "owned-v1/work/stuck", "owned-v1/sha256/0-stuck"])
def test_a_tree_that_cannot_be_removed_stops_no_pull_or_prune(image, cache, monkeypatch, place):
    def remove(directory, plainly=store._remove):
        if any(Path(directory).rglob("theirs")):
            raise SandboxError("the subordinate ids are gone")
        plainly(directory)

    def pull_and_prune():
        with ExitStack() as held:
            resolve(image(archives.file("a")), held)
        return inventory.prune()[0]

    (cache / "images" / place / "theirs").mkdir(parents=True)
    cache.chmod(0o700)
    monkeypatch.setattr(store, "_remove", remove)
    for _ in range(2):
        with pytest.warns(UserWarning, match="remain in .*stuck: the subordinate ids are gone"):
            assert len(pull_and_prune()) == 1


@pytest.mark.parametrize(
    ("entry", "user", "ids", "match"),
    [
        (owned(archives.file("a"), 70000, 0), "", None, "the uid 70000.*0 to 65535. Build"),
        (owned(archives.file("a"), 0, -2), "", None, "the gid 4294967294"),
        (archives.file("a"), "65536", None, "the uid 65536"),
        (owned(archives.file("a"), 2000), "", Ids(1, 100, 1999), "0 to 1999.*/etc/subuid"),
        (archives.file("a"), "", Ids(1), "need subordinate ids.*/etc/subuid"),
    ],
)
def test_ids_that_the_host_cannot_map_are_refused(image, cache, monkeypatch, entry, user, ids, match):
    require("process")
    if ids:
        monkeypatch.setattr(IdMap, "for_cache", lambda: IdMap(ids, ids))
    with pytest.raises(UnsupportedError, match=f"as_built: .*{match}"):
        Sandbox("process", image=image(entry, User=user), as_built=True).exec(["true"])
    assert not [*cache.glob("images/owned-*/sha256/*"), *cache.glob("images/*/work/*")]


def test_a_copy_that_fails_leaves_nothing(image, cleanup, cache):
    require("process")
    path = image(owned(archives.directory("d", 0o700), 5), archives.file("d/a"))
    root = resolve(path, cleanup).root
    root.with_name(originals.ATTRIBUTES).write_text('{"/d": [5, 5, 448, ""], "/d/a": [0, 0, 420, "00"]}')
    with pytest.raises(BackendUnavailableError, match="image cache"):
        Sandbox("process", image=path, as_built=True).exec(["true"])
    assert not [*cache.glob("images/owned-*/sha256/*"), *cache.glob("images/*/work/*")]


def test_it_refuses_a_policy_that_forbids_root(tmp_path):
    (tmp_path / "policy.toml").write_text("as_built = true\nallow_root = false\n")
    for contradict in (
        lambda: Policy(as_built=True, allow_root=False),
        lambda: Policy.from_file(tmp_path / "policy.toml"),
        lambda: Sandbox(policy=Policy(as_built=True), allow_root=False),
        lambda: Sandbox(policy=Policy(allow_root=False), as_built=True),
    ):
        with pytest.raises(PolicyError, match=r"as_built: .*allow_root=False"):
            contradict()


def test_the_root_that_it_implies_goes_with_it():
    policy = pickle.loads(pickle.dumps(attrs.evolve(Policy(), as_built=True)))
    assert policy.allow_root is True
    assert Sandbox(policy=policy, as_built=False).policy.allow_root is False
    assert attrs.evolve(Policy(as_built=True, allow_root=True), as_built=False).allow_root is True
    assert Policy().allow_root is False
    assert len({Policy(), Policy(allow_root=False)}) == 1
    assert ", allow_root=False, " in repr(Policy())


def test_it_needs_an_image_that_records_owners(tmp_path):
    with pytest.raises(PolicyError, match=r"as_built: there is no image.*Give `image`"):
        Sandbox(as_built=True)
    (tmp_path / "rootfs/bin").mkdir(parents=True)
    with pytest.raises(UnsupportedError, match=r"as_built: .* is a root directory"):
        Sandbox("process", image=tmp_path / "rootfs", as_built=True).exec(["true"])
    with pytest.raises(PolicyError, match="spawn: give `argv`"):
        Sandbox("process").spawn()
