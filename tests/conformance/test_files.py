import asyncio
import errno
import os
import posixpath
import stat
import time

import pytest

from isolate import AsyncSandbox, Changes, Limits, Mount, PolicyError
from tests.host import contents, plant, token


def failure(function, *arguments, **keywords):
    with pytest.raises(OSError) as caught:  # noqa: PT011
        function(*arguments, **keywords)
    return type(caught.value), caught.value.errno


def test_files_and_commands_see_the_same_content(sb, here, tmp):
    data = bytes(range(256)) * 5000
    sb.files.write_bytes(f"{here}/new/parents/data", data)
    assert sb.files.read_bytes(f"{here}/new/parents/data") == data
    sb.files.write_bytes(f"{here}/new/parents/data", b"")
    assert sb.files.read_bytes(f"{here}/new/parents/data") == b""

    relative, elsewhere = f"{posixpath.basename(here)}/é \n.txt", f"{tmp}/{token()}"
    sb.files.write_text(relative, "é\r\n", encoding="latin-1")
    sb.files.write_text(elsewhere, "é\r")
    assert sb.exec(["cat", relative, elsewhere]).stdout_bytes == b"\xe9\r\n\xc3\xa9\r"
    assert sb.files.read_text(relative, encoding="latin-1") == "é\r\n"


def test_list_stat_and_exists(sb, here):
    setup = "printf abc > a; chmod 640 a; touch -d @1000 a; mkdir b; ln -s a c; ln -s no d; mkfifo e"
    sb.shell(f"{setup}; touch \"$(printf 'f\\377')\"", cwd=here).check()
    listing = sb.files.list(here)
    assert [entry.name for entry in listing] == ["a", "b", "c", "d", "e", "f\udcff"]
    assert [entry.kind for entry in listing] == ["file", "directory", "link", "link", "other", "file"]
    assert (listing[0].size, listing[0].mode, listing[0].modified) == (3, 0o640, 1000)
    assert sb.files.stat(f"{here}/a") == listing[0]
    assert sb.files.stat(f"{here}/b/").is_dir
    assert sb.files.stat(f"{here}/c").is_file
    assert sb.files.stat(f"{here}/c", follow_symlinks=False).kind == "link"
    assert [sb.files.exists(f"{here}/{name}") for name in ("f\udcff", "d", "a/x")] == [True, False, False]
    assert posixpath.basename(here) in [entry.name for entry in sb.files.list()]


def test_mkdir_and_remove(sb, here):
    sb.files.mkdir(f"{here}/a/b")
    sb.files.mkdir(f"{here}/a/b")
    sb.files.mkdir(f"{here}/empty", parents=False, exist_ok=False)
    sb.shell("mkdir kept; touch kept/file a/b/file; ln -s ../kept a/link; ln -s kept link", cwd=here).check()
    sb.files.remove(f"{here}/empty")
    sb.files.remove(f"{here}/link/", recursive=True)
    sb.files.remove(f"{here}/a", recursive=True)
    assert sb.exec(["find", "."], cwd=here).stdout.split() == [".", "./kept", "./kept/file"]


def test_failures_are_the_built_in_errors(sb, here, tmp_path):
    setup = "touch file secret; chmod 0 secret; mkdir -p dir/x; mkfifo fifo; ln -s loop loop"
    sb.shell(setup, cwd=here).check()
    files = sb.files
    write = lambda path: files.write_text(path, "x" * 1_000_000)  # noqa: E731
    download = lambda path: files.download(path, tmp_path / "out")  # noqa: E731
    missing, special = (FileNotFoundError, errno.ENOENT), (OSError, errno.EINVAL)
    cases = [
        *((method, "absent", missing) for method in (files.stat, files.list, files.remove, download)),
        *((method, "fifo", special) for method in (files.read_bytes, write, download)),
        *((method, "loop", (OSError, errno.ELOOP)) for method in (files.read_bytes, write, download)),
        *((method, "dir", (IsADirectoryError, errno.EISDIR)) for method in (files.read_text, write)),
        *((method, "secret", (PermissionError, errno.EACCES)) for method in (files.read_bytes, write)),
        (files.list, "file", (NotADirectoryError, errno.ENOTDIR)),
        (write, "file/x", (NotADirectoryError, errno.ENOTDIR)),
        (files.mkdir, "file", (FileExistsError, errno.EEXIST)),
        (lambda path: files.mkdir(path, exist_ok=False), "dir", (FileExistsError, errno.EEXIST)),
        (lambda path: files.mkdir(path, parents=False), "absent/x", missing),
        (files.remove, "dir", (OSError, errno.ENOTEMPTY)),
    ]
    assert [failure(method, f"{here}/{name}") for method, name, _ in cases] == [case[2] for case in cases]
    assert failure(files.read_bytes, "/dev/zero") == special
    assert failure(write, "/usr/new")[1] in (errno.EROFS, errno.EACCES)
    assert failure(files.upload, tmp_path / "absent") == missing
    assert not files.exists(f"{here}/loop")
    assert not os.listdir(tmp_path)
    with pytest.raises(FileNotFoundError) as caught:
        files.read_text(f"{here}/absent")
    assert caught.value.filename == f"{here}/absent"


def test_bad_arguments_are_refused(sb):
    for path in ("", "a\0b"):
        with pytest.raises(ValueError, match="not a path"):
            sb.files.read_text(path)
    with pytest.raises(TypeError):
        sb.files.write_bytes("x", "text")
    with pytest.raises(TypeError, match="use write_bytes"):
        sb.files.write_text("x", b"bytes")
    with pytest.raises(PolicyError, match="max_bytes"):
        sb.files.read_bytes("x", max_bytes=-1)
    with pytest.raises(PolicyError, match="allow_root"):
        sb.files.read_text("/etc/passwd", user="root")


def test_a_tree_goes_in_and_comes_out_the_same(sb, here, tmp_path):
    files = {"run.sh": "echo ran", "a/b/é.txt": "x" * 600_000, "a/empty": "", "f\udcff": "odd"}
    tree = plant(tmp_path / "tree", files)
    (tree / "hollow").mkdir()
    (tree / "a/link").symlink_to("../run.sh")
    (tree / "run.sh").chmod(0o755)
    os.utime(tree / "run.sh", (1000, 1000))
    os.mkfifo(tree / "fifo")
    with pytest.warns(UserWarning, match="special files: fifo"):
        sb.files.upload(tree, f"{here}/in/tree")
    assert sb.shell("in/tree/a/link", cwd=here).stdout == "ran\n"

    out = plant(tmp_path / "out", {"mine": "stays", "run.sh": "is replaced"})
    sb.files.download(f"{here}/in/tree", out)
    assert contents(out) == {**files, "mine": "stays"}
    assert os.readlink(out / "a/link") == "../run.sh"
    assert (out / "hollow").is_dir()
    copied = (out / "run.sh").stat()
    assert (copied.st_mode & stat.S_IXUSR, copied.st_mtime, copied.st_uid) == (0o100, 1000, os.geteuid())


def test_a_single_file_goes_in_and_out_through_the_callers_own_links(sb, tmp_path):
    name = token()
    plant(tmp_path / "real", {"file": "text"})
    (tmp_path / name).symlink_to("real/file")
    (tmp_path / "way").symlink_to("real")
    sb.files.upload(tmp_path / name)
    sb.files.download(name, tmp_path / "way/new/copy")
    assert contents(tmp_path / "real") == {"file": "text", "new/copy": "text"}


def test_planted_links_never_lead_to_the_host(sb, here, tmp_path):
    canary = plant(tmp_path / "host", {"canary": token()})
    before = contents(canary)
    links = f"ln -s {canary} absolute; ln -s ../host climbing; ln -s .. d/up; ln -s d/up/.. twisted"
    sb.shell(f"mkdir d; {links}; mkfifo fifo; touch setid; chmod 6755 setid", cwd=here).check()
    with pytest.warns(UserWarning, match="absolute, climbing, fifo, twisted"):
        sb.files.download(here, tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["d", "setid"]
    assert sb.files.stat(f"{here}/setid").mode == 0o6755
    assert not (tmp_path / "out/setid").stat().st_mode & 0o7000

    assert failure(sb.files.download, f"{here}/absolute/canary", tmp_path / "stolen")
    with pytest.raises(OSError, match="Not a directory"):
        sb.files.upload(plant(tmp_path / "in", {"absolute/canary": "changed"}), here)
    assert contents(canary) == before


def test_a_link_planted_in_an_rw_mount_is_not_followed_on_the_host(make, tmp_path):
    private = plant(tmp_path / "private", {token(): "secret"})
    before, project = contents(private), plant(tmp_path / "project", {"work/file": ""})
    sb = make(mounts=[Mount(project, "/project", "rw")], workdir="/project/work")
    sb.files.download("/project/work", project / "control")
    sb.files.upload(project / "control", "/tmp/control")
    sb.shell(f"cd /project; rm -r work; ln -s {private} work; ln -s {private} out").check()
    assert failure(sb.files.download, "/tmp/control", project / "out") == (OSError, errno.ELOOP)
    assert failure(sb.files.download, "/tmp/control/file", project / "out/x") == (OSError, errno.ELOOP)
    assert failure(sb.files.upload, project / "out", "/tmp/in") == (OSError, errno.ELOOP)
    assert sb.changes() == Changes([], [], ["/project/work/file"])
    assert contents(private) == before


@pytest.mark.unless_different("quotas")
def test_caps_hold_and_leave_no_half_written_file(make, tmp_path):
    sb = make(limits=Limits(disk="2MiB"))
    too_large = (OSError, errno.EFBIG)
    sb.files.write_bytes("tree/data", bytes(500_000))
    assert len(sb.files.read_bytes("tree/data", max_bytes=500_000)) == 500_000
    assert failure(sb.files.read_bytes, "tree/data", max_bytes=499_999) == too_large
    assert failure(sb.files.read_bytes, "/proc/self/status", max_bytes=10) == too_large
    out = plant(tmp_path / "out", {"data": "earlier"})
    assert failure(sb.files.download, "tree", out, max_bytes=499_999) == too_large
    sb.exec(["truncate", "-s", "20M", "sparse"]).check()
    assert failure(sb.files.download, "sparse", out / "sparse") == too_large
    assert contents(out) == {"data": "earlier"}

    large = plant(tmp_path / "large", {"data": "x" * 4_000_000})
    assert failure(sb.files.upload, large, "tree") == (OSError, errno.ENOSPC)
    assert [(entry.name, entry.size) for entry in sb.files.list("tree")] == [("data", 500_000)]
    assert failure(sb.files.write_bytes, "full", bytes(4_000_000)) == (OSError, errno.ENOSPC)


def test_async_files(backend, tmp_path):
    async def main():
        async with AsyncSandbox(backend) as sb:
            await sb.files.upload(plant(tmp_path / "in", {"a": "1"}), "tree")
            await asyncio.gather(sb.files.write_text("tree/b", "2"), sb.files.write_bytes("tree/c", b"3"))
            await sb.files.remove("tree/a")
            await sb.files.download("tree", tmp_path / "out")
            with pytest.raises(FileNotFoundError):
                await sb.files.read_text("tree/a")
            return sb.workdir, await sb.changes()

    workdir, changes = asyncio.run(main())
    assert changes.added == [f"{workdir}/tree/b", f"{workdir}/tree/c"]
    assert contents(tmp_path / "out") == {"b": "2", "c": "3"}


@pytest.mark.parametrize("mode", ["copy", "rw"])
def test_changes(make, tmp_path, mode):
    names = ("same", "edited", "backdated", "mode", "gone", "dir/gone", ".env")
    project = plant(tmp_path / "project", dict.fromkeys(names, "old"))
    other = plant(tmp_path / "other", {"same": "", "edited": ""})
    time.sleep(0.02)  # a file system's clock moves in ticks
    mounts = [
        Mount(project, "/project", mode, exclude=[".env"]),
        Mount(other, "/other", "copy"),
        Mount(other / "edited", "/single", "copy"),
    ]
    sb = make(mounts=mounts, workdir="/project")
    assert not sb.changes()
    script = """
        cat same; echo new > edited; chmod +x mode; rm -r gone dir; mkdir -p new/empty; touch new/file
        touch -r backdated /tmp/time; printf new > backdated; touch -r /tmp/time backdated; ln -s same link
        echo new > /other/edited; echo new > /single
    """
    sb.shell(script).check()
    assert sb.changes() == Changes(
        added=["/project/link", "/project/new/file"],
        changed=["/other/edited", "/project/backdated", "/project/edited", "/project/mode", "/single"],
        deleted=["/project/dir/gone", "/project/gone"],
    )


def test_a_download_gives_a_writable_mount_no_name_of_a_file_outside(make, tmp_path):
    (tmp_path / "shared").mkdir()
    sb = make(mounts=[Mount(tmp_path / "shared", "/data", "rw")])
    sb.shell("mkdir -p tree/shared && echo one > tree/file && ln tree/file tree/shared/file").check()
    sb.files.download("tree", tmp_path)
    assert (tmp_path / "file").read_text() == (tmp_path / "shared/file").read_text() == "one\n"
    assert (tmp_path / "file").stat().st_nlink == 1
