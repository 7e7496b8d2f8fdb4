"""Every way of moving files, against a model, over random trees. ISOLATE_TEST_SEEDS=100 tries more."""

import os
import random

import pytest

from isolate import Mount

from . import tree_model as model

pytestmark = [
    pytest.mark.parametrize("seed", range(int(os.environ.get("ISOLATE_TEST_SEEDS", "2")))),
    pytest.mark.filterwarnings("ignore:Left out of the copy", "ignore:mounts.exclude"),
]
UMASK = 0o027


@pytest.fixture(autouse=True)
def _umask():
    before = os.umask(UMASK)
    yield
    os.umask(before)


def inside(sb, top):
    return sb.run(f"{model.OBSERVE}\nobserve({top!r})").check().value


def assert_changes(sb, before, after, untouched):
    """A file that only gained or lost a name, or was moved away and back, may be called changed too."""
    changes, top = sb.changes(), f"{sb.workdir}/copy/"
    added, changed, deleted = (
        {path.removeprefix(top) for path in paths}
        for paths in (changes.added, changes.changed, changes.deleted)
    )
    old, new = (
        {p: facts[:4] for p, facts in tree.items() if facts[0] != "directory"} for tree in (before, after)
    )
    assert (added, deleted) == (new.keys() - old.keys(), old.keys() - new.keys())
    differing = {path for path in old.keys() & new.keys() if old[path] != new[path]}
    assert differing <= changed <= (old.keys() & new.keys()) - untouched


def test_an_upload_comes_back(sb, here, tmp_path, seed):
    tree = model.random_tree(random.Random(seed))
    source = model.build(tmp_path / "source", tree)
    sb.files.upload(source, f"{here}/tree")
    assert inside(sb, f"{here}/tree") == model.expected(model.copied(tree))
    for _ in ("new", "over itself"):
        sb.files.download(f"{here}/tree", tmp_path / "out")
        assert model.observe(tmp_path / "out") == model.expected(model.downloaded(tree, UMASK))
    sb.files.download(f"{here}/tree", source)
    assert model.observe(source) == model.expected(tree)


def test_a_live_mount_comes_back_without_what_it_hides(make, tmp_path, seed):
    rng = random.Random(seed)
    tree = model.random_tree(rng)
    exclude, hidden = model.random_exclusions(rng, tree)
    source = model.build(tmp_path / "source", tree)
    sb = make(mounts=[Mount(source, "/data", ["rw", "ro"][seed % 2], exclude)])
    sb.files.download("/data", tmp_path / "out")
    found, wanted = model.observe(tmp_path / "out"), model.downloaded(model.without(tree, hidden), UMASK)
    # A mirrored mount has no hard links.
    assert {p: f[:4] for p, f in found.items()} == {p: f[:4] for p, f in model.expected(wanted).items()}
    sb.files.download("/data", source)
    assert model.observe(source) == model.expected(tree)


def test_a_copy_is_edited_saved_forked_and_brought_back(make, tmp_path, seed):
    rng = random.Random(seed)
    original = model.random_tree(rng)
    exclude, hidden = model.random_exclusions(rng, original)
    source = model.build(tmp_path / "source", original)
    sb = make(mounts=[Mount(source, "/workspace/copy", "copy", exclude)])
    tree = model.copied(model.without(original, hidden))
    before = model.expected(tree)
    assert inside(sb, "copy") == before
    assert not sb.changes()

    lone = {path for path, node in tree.items() if list(tree.values()).count(node) == 1}
    script = model.edit(rng, tree)
    sb.run(f"import os; os.chdir('copy')\n{script}\nos.chdir('..')").check()
    after = model.expected(tree)
    untouched = {p for p in lone if not any(repr(step) in script for step in (p, *model.above(p)))}
    assert_changes(sb, before, after, untouched)

    sb.snapshot(tmp_path / "saved")
    with sb.fork(memory=False) as twin:
        assert inside(twin, "copy") == after
    assert inside(make(restore=tmp_path / "saved"), "copy") == after
    assert inside(sb, "copy") == after

    if model.is_readable(tree):
        sb.files.download("copy", tmp_path / "out")
        assert model.observe(tmp_path / "out") == model.expected(model.downloaded(tree, UMASK))
    else:
        with pytest.raises(PermissionError):
            sb.files.download("copy", tmp_path / "out")
        assert not (tmp_path / "out").exists()
    assert_merges_or_changes_nothing(sb, source, original, hidden, tree)


def assert_merges_or_changes_nothing(sb, source, original, hidden, tree):
    old, arriving = model.expected(original), model.without(model.downloaded(tree, UMASK), hidden)
    is_directory = {path: node.kind == "directory" for path, node in original.items()}
    clashes = any(
        is_directory.get(p, n.kind == "directory") != (n.kind == "directory") for p, n in arriving.items()
    )
    failure = None
    try:
        sb.files.download("copy", source)
    except OSError as error:
        failure = type(error)
    if failure:
        # The caller too may be shut out of one of its own directories.
        assert clashes or (failure is PermissionError and (os.geteuid() or not model.is_readable(tree)))
        assert model.observe(source) == old
        return
    found, new = model.observe(source), model.expected(arriving)
    assert not clashes
    assert found.keys() == old.keys() | new.keys()
    for path, facts in found.items():
        if path not in new:
            assert facts[:4] == old[path][:4]
        elif facts[0] == "link":
            assert facts == new[path]
        else:
            assert (facts[0], *facts[2:4]) == (new[path][0], *new[path][2:4])
            allowed = old[path][1] | 0o100 if old.get(path, "?")[0] == facts[0] else tree[path].mode | 0o700
            assert not facts[1] & ~allowed
