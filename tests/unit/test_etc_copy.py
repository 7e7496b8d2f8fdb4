"""Which of the host's /etc is public, and the life of its copy in the cache."""

import errno
import gc
import os
import shutil
from pathlib import Path

import pytest

from isolate import Mount, Policy, PolicyError
from isolate.host import etc_copy, public_etc
from isolate.plan import Plan
from isolate.plan.layout import Bind
from tests.host import token
from tests.support import etc

OWN = {"passwd": "ours\n"}


@pytest.fixture
def root(tmp_path, monkeypatch):
    root = tmp_path / "root"
    etc.make_root(root, token())
    monkeypatch.setattr(etc_copy, "ROOT", str(root))
    monkeypatch.setattr(etc_copy, "_latest", None)
    monkeypatch.setenv("ISOLATE_CACHE", str(tmp_path / "home/cache"))
    return root


def install_a_package(root):
    with open(root / "var/lib/dpkg/status", "a") as status:
        status.write("\nPackage: another\n")


def test_only_what_is_public_is_taken(root):
    assert public_etc.public_etc(str(root), ()).keys() == etc.PUBLIC.keys()


def test_a_file_with_answers_filled_in_gives_way_to_its_template(root):
    with open(root / "var/lib/dpkg/info/lang-common:amd64.md5sums", "a") as digests:
        digests.write(f"{'0' * 32}  usr/lib/lang/answers.ini.ucf\n")
    assert public_etc.public_etc(str(root), ())["lang/answers.ini"] == "/usr/lib/lang/answers.ini.ucf"


def test_a_copy_that_cannot_be_finished_leaves_nothing(root, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "symlink", full)
    assert etc_copy.current(OWN) is None
    assert not any(path.is_dir() for path in Path(os.environ["ISOLATE_CACHE"], "etc").iterdir())


def test_without_a_package_database_only_harmless_formats_are_taken(root):
    shutil.rmtree(root / "var")
    assert public_etc.public_etc(str(root), ()).keys() == etc.GENERATED.keys()


def test_a_file_that_is_edited_just_after_its_check_is_shown_as_it_was_checked(root, monkeypatch):
    judge, edited = public_etc._if_public, []

    def judge_and_edit(name, entry, digests):
        if verdict := judge(name, entry, digests):
            edited.append(Path(entry.path).write_text("password"))
        return verdict

    monkeypatch.setattr(public_etc, "_if_public", judge_and_edit)
    copy = Path(etc_copy.current(OWN).path)
    assert edited
    assert {name: (copy / name).read_text() for name in etc.SHIPPED} == etc.SHIPPED


def test_a_later_process_reads_nothing_of_the_packages(root, monkeypatch):
    first = etc_copy.current(OWN)
    monkeypatch.setattr(etc_copy, "_latest", None)
    monkeypatch.setattr(public_etc, "public_etc", lambda *_: pytest.fail("the host was read again"))
    assert etc_copy.current(OWN) == first


def test_the_copy_follows_the_packages_and_old_ones_go_unless_they_are_in_use(root):
    in_use = etc_copy.current(OWN)
    (root / "etc/tool/tool.conf").unlink()
    for _ in range(7):
        install_a_package(root)
        latest = etc_copy.current(OWN)
        gc.collect()
    assert not Path(latest.path, "tool/tool.conf").exists()
    assert Path(in_use.path, "tool/tool.conf").read_text() == "as shipped\n"
    assert len(list(Path(latest.path).parent.glob("*/passwd"))) <= 5


@pytest.mark.parametrize("lost", ["the cache", "the end of its making"])
def test_a_copy_that_is_not_whole_is_made_again(root, monkeypatch, lost):
    copy = Path(etc_copy.current(OWN).path)
    if lost == "the cache":
        shutil.rmtree(os.environ["ISOLATE_CACHE"])
    else:
        monkeypatch.setattr(etc_copy, "_latest", None)
        copy.with_suffix(".lock").unlink()
        (copy / "tool/tool.conf").unlink()
    assert Path(etc_copy.current(OWN).path, "tool/tool.conf").read_text() == "as shipped\n"


def test_the_callers_umask_does_not_close_the_copy(root):
    before = os.umask(0o077)
    try:
        copy = Path(etc_copy.current(OWN).path)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in (copy, *copy.glob("tool/**/*"))} == {0o755, 0o644}


def test_a_plain_plan_has_as_many_parts_however_many_packages_there_are(root, monkeypatch):
    few = Plan.of("id", Policy()).layout
    monkeypatch.setattr(etc_copy, "ROOT", "")
    many = Plan.of("id", Policy()).layout
    assert few != many
    assert (len(few.entries), len(few.mounts)) == (len(many.entries), len(many.mounts))


def test_without_a_cache_there_is_still_a_plan_with_our_own_files(root, monkeypatch):
    monkeypatch.setenv("ISOLATE_CACHE", str(root / "etc/pip.conf/cache"))
    plan = Plan.of("id", Policy())
    assert plan.etc is None
    assert "/etc/passwd" in {entry.path for entry in plan.layout.entries}
    assert "/etc" not in {mount.path for mount in plan.layout.mounts if isinstance(mount, Bind)}


def test_no_live_mount_may_reach_the_copy(root, tmp_path):
    Plan.of("id", Policy())
    with pytest.raises(PolicyError, match="where isolate keeps what it runs"):
        Plan.of("id", Policy(mounts=[Mount(tmp_path / "home", "/data", "rw")]))
    assert Plan.of("id", Policy(mounts=[Mount(tmp_path / "home", "/data", "copy")])).grants
