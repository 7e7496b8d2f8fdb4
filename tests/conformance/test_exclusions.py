"""What a mount excludes stays hidden by every road, and stays whole on the host."""

import asyncio
import os
import threading

import pytest

from isolate import AsyncSandbox, Limits, Mount, PolicyError, Sandbox
from isolate.plan.grants import MOST_MOUNT_POINTS
from tests.host import contents, plant, succeeding, token

MODES = ["ro", "copy", "rw"]


@pytest.mark.parametrize(("mode", "readonly"), [*((mode, []) for mode in MODES), ("copy", ["cfg"])])
def test_a_hidden_path_is_never_downloaded_or_replaced(make, tmp_path, mode, readonly):
    shown = {"cfg/x": "x", "y": "y"}
    files = {**shown, "cfg/.env": token(), "cfg/keys/id": token()}
    project, other = plant(tmp_path / "project", files), plant(tmp_path / "other", files)
    sb = make(mounts=[Mount(project, "/workspace", mode, ["**/.env", "cfg/keys"], readonly)])
    for target in (project, other, tmp_path / "new"):
        sb.files.download(".", target)
    assert (contents(project), contents(other), contents(tmp_path / "new")) == (files, files, shown)
    assert not (tmp_path / "new/cfg/keys").exists()
    for path in ("cfg/.env", "cfg/keys"):
        with pytest.raises(OSError, match=r"Hidden by|No such file"):
            sb.files.download(path, other / path)

    sb.shell("cp -r . ~/copy").check()
    home = sb.shell("printf %s ~").stdout
    sb.files.download(f"{home}/copy", other)
    sb.shell("cd ~/copy/cfg; rm -f .env; mkdir -p keys; echo theirs | tee .env keys/id").check()
    with pytest.warns(UserWarning, match=r"what a mount excludes: cfg/\.env, cfg/keys$"):
        sb.files.download(f"{home}/copy", project)
    assert (contents(project), contents(other)) == (files, files)


def test_a_download_aimed_at_an_excluded_path_replaces_nothing(make, tmp_path):
    files = {".env": token(), "keys/id": token(), "results/old": ""}
    plant(tmp_path, files)
    sb = make(mounts=[Mount(tmp_path, "/workspace", "copy", [".env", "keys", "results"])])
    sb.shell("mkdir keys; echo theirs | tee .env keys/id other").check()
    for source, target in [(".env",) * 2, (".env", ""), ("other", ".env"), ("keys",) * 2, ("keys/id",) * 2]:
        with pytest.raises(FileExistsError, match="A mount excludes this"):
            sb.files.download(source, f"{tmp_path}/{target}")
    sb.files.download("other", tmp_path / "results/old")
    assert contents(tmp_path) == {**files, "results/old": "theirs\n"}


def test_a_hidden_file_says_so(make, tmp_path):
    plant(tmp_path, {".env": token(), "x": ""})
    sb = make(mounts=[Mount(tmp_path, "/workspace", "rw", [".env"])])
    assert sb.shell(". ./.env && cat .env").stdout.startswith("# This file is hidden")
    with pytest.raises(PermissionError, match="Hidden by the `exclude`"):
        sb.files.read_text(".env")


@pytest.mark.parametrize("mode", MODES)
def test_other_names_and_files_made_before_the_start_are_hidden(backend, tmp_path, mode):
    secret = token()
    plant(tmp_path, {".env": secret, "keys/id": secret, "a/shown": "shown"})
    for first, second in ((".env", "a/env"), ("keys/id", "id"), ("a/shown", "shown")):
        os.link(tmp_path / first, tmp_path / second)
    sandbox = Sandbox(backend, mounts=[Mount(tmp_path, "/workspace", mode, ["**/.env", "keys", "late"])])
    plant(tmp_path, {"a/.env": secret, "late": secret})
    with sandbox as sb:
        assert sb.shell(f"grep -rl {secret} .; cat shown a/shown").stdout == "shownshown"


def test_a_restore_hides_what_a_mount_excludes_and_a_fork_keeps_its_own(make, tmp_path):
    project, secret, saved = plant(tmp_path / "project", {"x": "x"}), token(), tmp_path / "saved"
    first = make(mounts=[Mount(project, "/workspace", "copy")])
    setup = f"mkdir -p a keys; echo {secret} | tee a/.env keys/id real; ln a/.env 0; ln keys/id z"
    first.shell(f"{setup}; ln -s real .env").check()
    first.snapshot(saved)
    plant(project, {".env": "", "keys/other": ""})
    with pytest.warns(UserWarning, match=r"as a mount excludes them: .*/a/\.env"):
        sb = make(mounts=[Mount(project, "/workspace", "copy", ["**/.env", "keys"])], restore=saved)
    assert sorted(sb.shell("find .").stdout.split()) == [".", "./a", "./x"]
    sb.files.write_text(".env", "its own")
    with sb.fork(memory=False) as twin:
        assert twin.files.read_text(".env") == "its own"


def test_a_pattern_that_matches_nothing_gets_a_warning_at_the_callers_line(make, tmp_path):
    plant(tmp_path, {"a/b.pem": ""})
    with pytest.warns(UserWarning, match=r"'\*\*\.pem' matches nothing.*mean '\*\*/\*\.pem'") as caught:
        make(mounts=[Mount(tmp_path, "/workspace", "copy", ["**.pem"])])
    assert "tests" in caught[0].filename.split(os.sep)


def test_only_the_start_walks_a_mount_and_not_in_the_loops_thread(backend, tmp_path, monkeypatch):
    plant(tmp_path, {"a/b/.env": ""})
    threads = set()

    def watched(real):
        def function(path="."):
            if str(path).startswith(str(tmp_path)):
                threads.add(threading.current_thread())
            return real(path)

        return function

    async def main():
        sandbox = AsyncSandbox(backend, mounts=[Mount(tmp_path, "/workspace", "ro", ["**/.env"])])
        assert not threads
        async with sandbox as sb, await sb.fork(memory=False):
            assert threads
            assert threading.current_thread() not in threads

    for name in ("scandir", "listdir"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    asyncio.run(main())


@pytest.mark.unless_different("quotas")
@pytest.mark.parametrize("mode", MODES)
def test_hundreds_of_matches_work(make, tmp_path, mode):
    secret = token()
    files = {f"{n}/{name}": secret for n in range(350) for name in (".env", "__pycache__/x")}
    files |= {"7/x": "", "8/LICENSE": ""}
    mount = Mount(plant(tmp_path, files), "/workspace", mode, ["*/.env", "**/__pycache__"])
    if mode == "rw":
        mount = Mount(tmp_path, "/workspace", mode, mount.exclude, ["*/LICENSE"])
    sb = make(mounts=[mount], limits=Limits(disk="1MiB"))
    assert sb.shell(f"grep -rl {secret} .; ls | wc -l").stdout == "350\n"
    allowed = ["touch 7/x"] * (mode != "ro")
    denied = ["mv 7 moved", "mv 7/.env 7/e", "rm 7/.env", "echo > 7/.env", "mv 7/__pycache__ 7/p"]
    denied += ["touch 7/__pycache__/y", "echo > 8/LICENSE", "mv 8/LICENSE 8/L"]
    assert succeeding(sb, allowed + denied * (mode != "copy")) == allowed
    assert contents(tmp_path) == files


def test_too_many_matches_are_refused_in_a_live_mount_and_work_in_a_copy(make, tmp_path):
    plant(tmp_path, {"kept": "", **{f"{n}.key": "" for n in range(MOST_MOUNT_POINTS + 1)}})
    assert make(mounts=[Mount(tmp_path, "/workspace", "copy", ["*.key"])]).shell("ls").stdout == "kept\n"
    with pytest.raises(PolicyError, match=r"2,001 mount points, and the limit is 2,000.*mode='copy'"):
        make(mounts=[Mount(tmp_path, "/workspace", "ro", ["*.key"])])
