"""Real git takes every patch, whatever the content and however little effort is left."""

import os
import random
import stat
import subprocess

import pytest

from isolate.session.changes.patch import Patch, Version

NAMES = ["plain", "a b", 'q"\\', "tab\there", "new\nline", "é", os.fsdecode(b"\xff"), "-dash", "trailing "]
PIECES = [
    b"a\n",
    b"b\n",
    b"c\r\n",
    b"\r",
    b"\n",
    b"--- a/x\n",
    b"diff --git a/x b/x\n",
    "é\u2028".encode(),
    b"\x0c",
]


def tree(top):
    """Each file's and link's mode as git sees it, and its content."""
    found = {}
    for path in top.rglob("*"):
        if path.is_symlink():
            found[str(path.relative_to(top))] = "link", os.fsencode(path.readlink())
        elif path.is_file():
            found[str(path.relative_to(top))] = path.stat().st_mode & stat.S_IXUSR, path.read_bytes()
    return found


def apply(patch, top, *options):
    env = {**os.environ, "GIT_CEILING_DIRECTORIES": str(top.parent), "GIT_CONFIG_GLOBAL": os.devnull}
    command = ["git", "apply", "--whitespace=nowarn", *options]
    subprocess.run(command, input=patch.encode(), cwd=top, env=env, check=True)


def some_version(chance):
    pieces = PIECES + [b"\0", b"\xff"] * (chance.random() < 0.2)
    content = b"".join(chance.choices(pieces, k=chance.choice([0, 1, 5, 60])))
    mode = chance.choice([None, 0o100644, 0o100644, 0o100755, 0o120777])
    return mode and Version(mode, chance.choice([b"here", b"there"]) if stat.S_ISLNK(mode) else content)


def plant(top, versions):
    top.mkdir()
    for name, version in versions.items():
        if version and stat.S_ISLNK(version.mode):
            os.symlink(version.content, os.fsencode(top / name))
        elif version:
            (top / name).write_bytes(version.content)
            (top / name).chmod(version.mode & 0o777)


@pytest.mark.parametrize("effort", [None, 500])
def test_git_applies_a_patch_between_any_two_trees(tmp_path, effort):
    chance = random.Random(1)
    names = [f"{number}{name}" for name in NAMES for number in range(40)]
    old, new = ({name: some_version(chance) for name in names} for _ in "ab")
    plant(tmp_path / "old", old)
    plant(tmp_path / "new", new)
    patch = Patch()
    patch.effort = effort or patch.effort
    for name in names:
        patch.add(name, old[name], new[name])
    apply(patch.text.getvalue(), tmp_path / "old")
    assert tree(tmp_path / "old") == tree(tmp_path / "new")


def test_a_comparison_past_the_effort_replaces_the_file_whole():
    old, new = (Version(0o100644, b"".join(b"%d\n" % n for n in range(start, 100))) for start in (0, 1))
    short, long = Patch(), Patch()
    long.effort = 100
    for patch in short, long:
        patch.add("f", old, new)
    assert "@@ -1,4 +1,3 @@" in short.text.getvalue()
    assert "@@ -1,100 +1,99 @@" in long.text.getvalue()
