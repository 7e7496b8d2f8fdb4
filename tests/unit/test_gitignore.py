"""The lines of a `.gitignore`, against git itself."""

import os
import random
import subprocess

import pytest

from isolate.formats import gitignore
from isolate.session.changes.ignoring import ignorer
from tests.support.programs import require

NAMES = ["a", "b", "ab", "a.b", "a1", "*", "a ", "#a", "!a", "a-", "a]"]
PARTS = ["a", "b", "*", "**", "a*", "*b", "?", "a**b", "[ab]", "[!a]", "[^a]*", "a[0-9]", "a[[:digit:]]"]
PARTS += ["\\*", "a\\ ", "a ", "#a", "\\#a", "\\!a", "*.*"]
PARTS += ["***", "[\\!b]*", "a[1\\]]", "a[0\\-9]"]


def test_random_lines_ignore_what_git_ignores(tmp_path):
    rng, files, expected = random.Random(1), [], set()
    for case in range(150):
        parts = (rng.choices(PARTS, k=rng.choice([1, 1, 2, 3])) for _ in range(3))
        lines = [rng.choice(["", "", "!", "/"]) + "/".join(p) + rng.choice(["", "", "/"]) for p in parts]
        (tmp_path / str(case)).mkdir()
        (tmp_path / f"{case}/.gitignore").write_text("\n".join(lines))
        paths, is_ignored = (
            ["/".join(rng.choices(NAMES, k=n % 4 + 1)) for n in range(40)],
            gitignore.matcher(lines),
        )
        files += (f"{case}/{path}" for path in paths)
        expected |= {f"{case}/{path}" for path in paths if is_ignored(path)}
    git = [require("git"), "-C", tmp_path, "-c", f"core.excludesFile={os.devnull}"]
    subprocess.run([*git, "init", "-q"], check=True)
    asked = "\0".join(files)
    said = subprocess.check_output([*git, "check-ignore", "-z", "--stdin"], input=asked, text=True)
    assert set(said.split("\0")[:-1]) == expected
    assert 500 < len(expected) < len(files) - 500


def test_no_line_takes_for_ever():
    is_ignored = gitignore.matcher(["*a" * 100 + "*b", "**/a*/" * 50 + "b/*", "[" * 100_000])
    assert not is_ignored("/".join(["a" * 250] * 100))
    assert is_ignored("a" * 250 + "b")


def test_a_line_is_relative_to_each_top_or_else_absolute():
    is_ignored = ignorer(["/*", "!/src", "/workspace/src/old"], ["/workspace"])
    assert [is_ignored(f"/workspace/{path}") for path in ("a", "src/a", "src/old/a")] == [True, False, True]
    with pytest.raises(ValueError, match=r"ignore: .* ends in a backslash"):
        ignorer(["a\\"], [])
