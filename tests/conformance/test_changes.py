"""Marks, `ignore` and patches. Real git applies each patch, and the result must be the sandbox's own tree."""

import asyncio
import errno
import os
import pickle
import subprocess

import pytest

from isolate import AsyncSandbox, Changes, Mount, SandboxClosedError
from tests.unit.test_patch import apply, tree

FILES = {
    "text": b"".join(b"line %d\n" % number for number in range(40)),
    "binary": bytes(range(256)),
    "crlf": b"a\r\nb\r\n",
    "script": b"echo\n",
    "gone": b"x\n",
    "touched": b"same\n",
    "to_link": b"file\n",
    "to_folder": b"file\n",
    "folder/inner": b"inner\n",
}
EDITS = r"""
sed -i 's/line 20/changed/' text; printf '\0\377' >> binary; printf 'c\r\n' >> crlf; chmod +x script; rm gone
touch touched empty; ln -sf text to_link; rm to_folder; mkdir to_folder; echo new > 'to_folder/a b "é'
rm -r folder; printf 'caf\351' > folder; ln -sfn binary link; mkfifo fifo
"""


@pytest.fixture
def project(tmp_path):
    top = tmp_path / "project"
    for name, content in FILES.items():
        (top / name).parent.mkdir(exist_ok=True, parents=True)
        (top / name).write_bytes(content)
    (top / "link").symlink_to("text")
    return top


def downloaded(sb, tmp_path):
    sb.shell("rm -f fifo").check()
    sb.files.download(sb.workdir, tmp_path / "downloaded")
    return tree(tmp_path / "downloaded")


def test_a_patch_turns_the_source_of_a_copy_into_the_sandboxs_tree(make, project, tmp_path):
    (project / ".env").write_text("KEY=1\n")
    sb, at_first = make(mounts=[Mount(project, "/workspace", "copy", exclude=[".env"])]), tree(project)
    sb.shell(EDITS + "mkdir -p .git/hooks; echo x > .git/hooks/pre-commit").check()
    patch = sb.changes().diff()
    assert "-line 20\n+changed\n" in patch
    assert not {"touched", ".git", "fifo", "KEY"} & set(patch.replace("/", " ").replace("=", " ").split())
    sb.shell("rm -r .git").check()
    apply(patch, project)
    assert tree(project) == downloaded(sb, tmp_path) | {".env": at_first[".env"]}

    with pytest.raises(OSError, match=r"no longer on the host.*mark\(\)"):
        sb.changes().diff()
    apply(patch, project, "--reverse")
    assert tree(project) == at_first


def test_a_forks_patch_leaves_out_a_change_of_mode_that_came_before(make, project):
    sb = make(mounts=[Mount(project, "/workspace", "copy")])
    sb.shell("chmod +x text").check()
    with sb.fork(memory=False) as twin:
        twin.shell("echo more >> text").check()
        patch = twin.changes().diff()
    assert " 100755\n" in patch
    assert "100644" not in patch


def test_a_patch_from_a_mark_needs_no_original(make, project, tmp_path):
    subprocess.run(["cp", "-a", project, tmp_path / "before"], check=True)
    sb = make(mounts=[Mount(project, "/workspace", "rw")])
    mark = sb.mark()
    assert not sb.changes(mark)
    sb.shell(EDITS).check()
    with pytest.raises(OSError, match="no longer on the host"):
        sb.changes().diff()
    apply(sb.changes(since=mark).diff(), tmp_path / "before")
    assert tree(tmp_path / "before") == downloaded(sb, tmp_path)


def test_each_mark_gives_what_came_after_it(sb, here):
    name, marks = os.path.basename(here), []
    sb.files.write_text(f"{here}/steady", "old\n")
    for turn in range(3):
        sb.files.write_text(f"{here}/turn", f"{turn}\n")
        marks.append(sb.mark())
    sb.run(f"open('{here}/turn', 'w').write('9\\n'); open('{here}/steady', 'w').write('new\\n')").check()
    for turn, mark in enumerate(marks):
        changes = sb.changes(mark)
        assert changes == Changes([], [f"{here}/steady", f"{here}/turn"], [])
        assert f"+++ b/{name}/turn\n@@ -1 +1 @@\n-{turn}\n+9\n" in changes.diff()
    assert "+++ b/steady\n@@ -1 +1 @@\n-old\n+new\n" in changes.diff(here)


def test_a_mark_copies_only_what_has_changed_since_the_last_even_if_that_was_dropped(make):
    sb = make()
    sb.files.write_bytes("data", bytes(1 << 20))
    sb.mark()
    sb.files.write_text("note", "1")
    sizes = {path: kept.store.size for path, kept in sb.mark()._kept.items()}
    assert sizes == {f"{sb.workdir}/data": 1 << 20, f"{sb.workdir}/note": 1}


def test_ignore_takes_the_lines_of_a_gitignore(sb, here):
    mark = sb.mark()
    made = ["a.py", "a.pyc", "keep.pyc", ".venv/lib/x", "src/x.egg-info/y", "top/z"]
    sb.shell(f"mkdir -p .venv/lib src/x.egg-info top; touch {' '.join(made)}", cwd=here).check()
    saved = f"\ufeff*.pyc\r\n# a comment\r\n!keep.pyc\r\n.venv/\r\n*.egg-info\r\n{here}/top\r\nwork*\r\n"
    for ignore in saved, saved.splitlines():
        assert sb.changes(mark, ignore=ignore).added == [f"{here}/a.py", f"{here}/keep.pyc"]


@pytest.mark.unless_different("quotas")
def test_a_directory_that_cannot_be_surveyed_can_be_ignored(make):
    sb = make()
    sb.run("import os; os.makedirs('.venv' + '/d' * 205)").check()
    with pytest.raises(OSError, match=r"nested.*`ignore`"):
        sb.changes()
    assert not sb.changes(ignore=[".venv"])


def test_a_file_past_the_limit_is_named_only_by_a_patch_that_needs_it(sb, here):
    sb.shell("truncate -s 65M large; echo 1 > small", cwd=here).check()
    mark = sb.mark()
    sb.shell("rm large; echo 2 > small", cwd=here).check()
    with pytest.raises(OSError, match=r"64 MiB.*`ignore`.*large") as caught:
        sb.changes(mark).diff()
    assert caught.value.errno == errno.EFBIG
    assert sb.changes(mark, ignore=["large"]).diff().endswith("-1\n+2\n")


def test_a_change_outside_the_workdir_is_not_dropped_in_silence(make, project, sb):
    other = make(mounts=[Mount(project, "/repo", "copy")])
    other.shell("rm /repo/gone").check()
    changes = other.changes()
    with pytest.raises(ValueError, match=r"/repo/gone.*outside the workdir"):
        changes.diff()
    assert changes.diff("/repo").startswith("diff --git a/gone b/gone\ndeleted file")
    with pytest.raises(ValueError, match="another sandbox's"):
        other.changes(sb.mark())
    with pytest.raises(SandboxClosedError, match="a copy"):
        pickle.loads(pickle.dumps(changes)).diff()


def test_the_async_twin_is_awaited(backend):
    async def main():
        async with AsyncSandbox(backend) as sb:
            mark = await sb.mark()
            await sb.files.write_text("a", "1")
            changes = await sb.changes(mark)
            assert changes == Changes([f"{sb.workdir}/a"], [], [])
            return await changes.diff()

    assert asyncio.run(main()).endswith("@@ -0,0 +1 @@\n+1\n\\ No newline at end of file\n")
