"""Mounts that are not live. The guest's part is the real one, unless a test forges its answers."""

import asyncio
import errno
import os
import warnings

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from isolate import AsyncSandbox, Mount, ProtocolError, Sandbox
from isolate.session.drivers.in_thread import run_blocking
from isolate.session.mirror.remote import Remote
from isolate.shared import drafts, frames, plain
from tests.backends import require
from tests.backends.copying import VIEW, Copying
from tests.host import contents, plant, token
from tests.waiting import time_to_get_going

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::isolate.WeakerIsolationWarning")

FILE, DIRECTORY = ("file", 0o644, 1, 0, 0, 0), ("directory", 0o755, 0, 0, 0, 0)


@pytest.fixture(scope="module")
def backend():
    return require(Copying())


@pytest.fixture
def shared(tmp_path):
    return plant(tmp_path / "shared", {"file": "old", "dir/inner": "old"})


@pytest.fixture
def sb(make, shared):
    return make(mounts=[Mount(shared, "/rw", "rw")], workdir="/rw")


def unseen(sb, script, meanwhile=lambda: None):
    """Change the guest's side, and let the host change its own, with no call boundary between."""
    process = sb.spawn(["bash", "-ec", f"{script}; echo done"])
    assert process.stdout.readline() == b"done\n", process.stderr.read()
    meanwhile()


def tree(top):
    def describe(path):
        if path.is_symlink():
            return "->", os.readlink(path)
        return None if path.is_dir() else path.read_text()

    paths = (top.joinpath(place, name) for place, *names in os.walk(top) for name in names[0] + names[1])
    return {str(path.relative_to(top)): describe(path) for path in paths}


def guests_tree(sb, tmp_path):
    sb.shell(f"cp -a /rw /tmp/{(name := token())}; cd /tmp; tar -cf {name}.tar {name}").check()
    sb.files.download(f"/tmp/{name}.tar", tmp_path / "copy.tar")
    assert os.system(f"tar -xf {tmp_path}/copy.tar -C {tmp_path}") == 0
    return tree(tmp_path / name)


def test_every_call_is_a_boundary(sb, shared, tmp_path):
    def waited():
        sb.spawn(["touch", "new"]).wait()

    writers = [
        lambda: sb.run("open('new', 'w').close()"),
        lambda: sb.exec(["touch", "new"]),
        lambda: sb.shell("touch new; sleep 300", timeout=time_to_get_going(sb)),
        lambda: sb.files.write_text("new", ""),
        lambda: sb.files.upload(plant(tmp_path, {"up": ""}) / "up", "new"),
        waited,
        lambda: unseen(sb, "touch new", sb.sync),
        lambda: unseen(sb, "touch new", sb.changes),
        lambda: unseen(sb, "touch new", sb.close),
    ]
    for write in writers:
        assert not sb.files.exists("new")
        write()
        (shared / "new").unlink()


def test_quick_rewrites_of_one_size_are_all_seen(sb, shared):
    for number in range(10, 40):
        (shared / "file").write_text(str(number))
        assert sb.run(
            f"seen = open('file').read(); open('file', 'w').write('x{number % 10}'); seen"
        ).value == str(number)
        assert (shared / "file").read_text() == f"x{number % 10}"


def test_kinds_modes_and_times_travel_both_ways(sb, shared, tmp_path):
    sb.shell(
        "rm -r dir file; mkdir file; echo a > file/a; echo b > dir; chmod 751 dir; touch -d @5 dir"
    ).check()
    assert tree(shared) == {"file": None, "file/a": "a\n", "dir": "b\n"}
    assert ((shared / "dir").stat().st_mode & 0o7777, (shared / "dir").stat().st_mtime) == (0o751, 5)
    (shared / "file/a").unlink()
    (shared / "file").rmdir()
    (shared / "file").symlink_to("dir")
    plant(shared, {"é\udcff\n": "odd"})
    assert guests_tree(sb, tmp_path) == {"file": ("->", "dir"), "dir": "b\n", "é\udcff\n": "odd"}


def test_a_link_is_copied_and_never_followed(sb, shared, tmp_path):
    private = plant(tmp_path / "private", {"inner": (secret := token())})
    sb.shell(f"rm -r dir; ln -s {private} dir; ln -sf {private}/inner file").check()
    assert tree(shared) == {"dir": ("->", str(private)), "file": ("->", f"{private}/inner")}
    assert sb.shell(f"grep -R {secret} .").stdout == ""
    sb.shell("rm dir file; mkdir dir; echo x | tee dir/inner file").check()
    assert tree(shared) == {"dir": None, "dir/inner": "x\n", "file": "x\n"}
    assert contents(private) == {"inner": secret}


def test_both_versions_of_a_conflict_are_kept(sb, shared, tmp_path):
    ours = {"file": "host", "same": "same", "kind": "host"}
    script = "printf guest > file; printf same > same; mkdir kind; printf guest > kind/inner"
    unseen(sb, script, lambda: plant(shared, ours))
    with pytest.warns(UserWarning, match=f"Both.*{shared}/file .*{shared}/file.sandbox-") as told:
        sb.sync()
    assert "same" not in str(told[0].message).replace(str(tmp_path), "")
    ((file,), (kind,)) = (shared.glob(f"{name}.sandbox-*") for name in ("file", "kind"))
    assert contents(shared) == ours | {"dir/inner": "old", file.name: "guest", f"{kind.name}/inner": "guest"}
    assert guests_tree(sb, tmp_path) == tree(shared)


def test_a_conflict_over_a_mounted_file(make, shared):
    sb = make(mounts=[Mount(shared / "file", "/file", "rw")])
    unseen(sb, "printf guest > /file", lambda: plant(shared, {"file": "host"}))
    with pytest.warns(UserWarning, match="Both"):
        assert sb.files.read_text("/file") == "host"
    assert [path.read_text() for path in sorted(shared.glob("file*"))] == ["host", "guest"]


def test_a_change_outlasts_a_deletion(sb, shared, tmp_path):
    def on_host():
        (shared / "file").unlink()
        plant(shared, {"dir/new": "host"})

    unseen(sb, "printf guest > file; rm -r dir", on_host)
    with pytest.warns(UserWarning, match="deleted"):
        sb.sync()
    assert guests_tree(sb, tmp_path) == tree(shared) == {"file": "guest", "dir": None, "dir/new": "host"}


def test_what_cannot_be_read_is_reported_once_and_not_taken_for_deleted(sb, shared):
    with pytest.warns(UserWarning, match=r"dir \(.*cannot be listed.*file \(Permission denied"):
        sb.shell("printf new | tee file dir/inner; chmod 0 dir file").check()
    sb.sync()
    assert contents(shared) == {"file": "old", "dir/inner": "old"}
    sb.shell("chmod 700 dir file").check()
    assert contents(shared) == {"file": "new", "dir/inner": "new"}


def test_a_source_that_has_gone_deletes_nothing(sb, shared, tmp_path):
    shared.rename(tmp_path / "moved")
    shared.symlink_to(plant(tmp_path / "other", {"canary": ""}))
    with pytest.warns(UserWarning, match=str(shared)):
        assert sb.shell("touch new; ls").stdout.split() == ["dir", "file", "new"]
    assert os.listdir(shared) == ["canary"]


def test_a_sparse_file_cannot_fill_the_host(shared):
    with Sandbox(Copying(room=1 << 20), mounts=[Mount(shared, "/rw", "rw")]) as sb:
        with pytest.warns(UserWarning, match="Larger than"):
            sb.shell("truncate -s 8M /rw/large; touch /rw/small")
        assert sorted(os.listdir(shared)) == ["dir", "file", "small"]


def test_a_guest_that_alters_read_only_copies_changes_nothing_outside(make, shared):
    plant(shared, {".env": "kept"})
    before = contents(shared)
    sb = make(mounts=[Mount(shared, "/rw", "rw", exclude=[".env"], readonly=["dir"]), Mount(shared, "/ro")])
    sb.shell(f"cd {VIEW}; echo x | tee rw/.env rw/dir/inner rw/dir/new ro/file rw/control").check()
    assert contents(shared) == before | {"control": "x\n"}


def forge(monkeypatch, files, sent=()):
    """Answer for the agent, which a guest with its own kernel can do."""

    def ask(self, task, size=0, *, feed=None, reader=None):
        if task["action"] == "survey":
            return {"/rw": {"summary": 1, "files": {"": DIRECTORY, **files}}}
        for entry in sent if task["action"] == "send" else ():
            message = frames.pack(frames.MESSAGE, payload=plain.encode({"target": "", **entry}))
            run_blocking(reader(message + frames.pack(frames.DATA, payload=b"x") + frames.pack(frames.END)))
        return {}

    monkeypatch.setattr(Remote, "_ask", ask)


@pytest.mark.parametrize(
    ("files", "sent"),
    [
        ({"..": DIRECTORY, "../new": FILE}, []),
        ({"/new": FILE}, []),
        ({".env": FILE}, []),
        ({"dir": DIRECTORY, "dir/inner": FILE}, []),
        ({"dir/inner": FILE}, []),
        ({"link": ("link", *FILE[1:]), "link/new": FILE}, []),
        ({"new": ("file", 0o4755, *FILE[2:])}, []),
        ({"new": "text"}, []),
        ({"": FILE}, []),
        ({"new": FILE}, [{"path": ".env", "stamp": FILE}]),
        ({"new": FILE}, [{"path": "new", "stamp": ("file", 0o4755, *FILE[2:])}]),
        ({"new": FILE}, [{"path": "new", "stamp": ("file", 0o644, 0, 0, 0, 0)}]),
    ],
)
def test_a_forged_answer_ends_the_sandbox_and_writes_nothing(make, tmp_path, monkeypatch, files, sent):
    shared = plant(tmp_path / "shared", {".env": "kept", "dir/inner": "kept"})
    sb = make(mounts=[Mount(shared, "/rw", "rw", exclude=[".env"], readonly=["dir"])])
    before = tree(tmp_path)
    forge(monkeypatch, files, sent)
    with pytest.raises(ProtocolError):
        sb.sync()
    assert (tree(tmp_path), sb.alive) == (before, False)


def test_a_forged_answer_that_keeps_the_rules_is_written(make, tmp_path, monkeypatch):
    sb = make(mounts=[Mount(tmp_path, "/rw", "rw")])
    forge(monkeypatch, {"new": FILE}, [{"path": "new", "stamp": FILE}])
    sb.sync()
    assert tree(tmp_path) == {"new": "x"}


def test_concurrent_calls_lose_nothing(backend, shared):
    async def main():
        async with AsyncSandbox(backend, mounts=[Mount(shared, "/rw", "rw")], workdir="/rw") as sb:
            await asyncio.gather(*(sb.shell(f"printf {n} > {n}") for n in range(12)))
            return await sb.changes()

    assert asyncio.run(main()).added == sorted(f"/rw/{n}" for n in range(12))
    assert all((shared / str(n)).read_text() == str(n) for n in range(12))


EDITS = st.lists(
    st.tuples(
        st.sampled_from(["write", "mkdir", "link", "remove"]), st.sampled_from(["a", "a/b", "a/b/c", "d"])
    ),
    max_size=4,
)


def script_of(edits, side):
    """Each write has a text of its own. What is in the way of an edit is removed first."""
    lines = [":"]
    for number, (edit, path) in enumerate(edits):
        lines += (
            f"{{ [ -d {p} -a ! -L {p} ] || {{ rm -f {p}; mkdir {p}; }}; }}"
            for p in ("a", "a/b")
            if path.startswith(f"{p}/")
        )
        make = {
            "write": f"printf {side}{number} > {path}",
            "mkdir": f"mkdir {path}",
            "link": f"ln -s x {path}",
        }
        lines += [f"rm -rf {path}", make.get(edit, ":")]
    return "; ".join(lines)


@settings(
    derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(start=EDITS, hosts=EDITS, guests=EDITS)
def test_any_edits_on_both_sides_converge_and_lose_no_write(backend, tmp_path, start, hosts, guests):
    def edit(top, edits, side):
        assert os.system(f"cd {top} && {script_of(edits, side)}") == 0

    shared, alone = plant(tmp_path / token(), {}), plant(tmp_path / token(), {})
    edit(shared, start, "start")
    edit(alone, guests, "guest")
    with Sandbox(backend, mounts=[Mount(shared, "/rw", "rw")], workdir="/rw") as sb:
        unseen(sb, script_of(guests, "guest"), lambda: edit(shared, hosts, "host"))
        written = {text for top in (shared, alone) for text in contents(top).values() if "start" not in text}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Both the host")
            sb.sync()
        assert written <= set(contents(shared).values())
        assert guests_tree(sb, tmp_path) == tree(shared)


@pytest.fixture
def host_disk_is_full(monkeypatch):
    def fail(fd, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return lambda: monkeypatch.setattr(drafts, "write_all", fail)


def test_a_move_that_cannot_be_brought_back_keeps_the_old_name(sb, shared, host_disk_is_full, monkeypatch):
    host_disk_is_full()
    with pytest.warns(UserWarning, match="No space left"):
        sb.shell("mv dir moved; rm file").check()
    assert contents(shared) == {"dir/inner": "old"}
    monkeypatch.undo()
    sb.sync()
    assert tree(shared) == {"moved": None, "moved/inner": "old"}


def test_a_mount_of_one_file_is_old_or_new(make, shared, host_disk_is_full, monkeypatch):
    sb = make(mounts=[Mount(shared / "file", "/file", "rw")])
    inode = (shared / "file").stat().st_ino
    host_disk_is_full()
    with pytest.warns(UserWarning, match="No space left"):
        sb.shell("printf n > /file").check()
    assert contents(shared) == {"file": "old", "dir/inner": "old"}
    monkeypatch.undo()
    sb.sync()
    assert (contents(shared), (shared / "file").stat().st_ino) == ({"file": "n", "dir/inner": "old"}, inode)
