"""An image keeps its owners and privileges inside, and they give nothing outside."""

import os
import re
import stat

import pytest

from isolate import Limits, Mount, PolicyError, Sandbox, SnapshotError
from tests.conformance.test_debug import value_of
from tests.support import archives, built, images
from tests.support.built import APP, DB, SECRET, STAFF
from tests.support.servers import reaching

SET_ID = stat.S_ISUID | stat.S_ISGID
GIT = "git --git-dir /tmp/git --work-tree ."


@pytest.fixture(scope="module", autouse=True)
def cache(backend, tmp_path_factory):
    with (
        pytest.MonkeyPatch.context() as patch,
        built.cache(tmp_path_factory.mktemp("cache"), patch) as folder,
    ):
        yield folder


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    settings = {"User": "app", "WorkingDir": "/app", "Entrypoint": ["sh", "-c"], "Cmd": ["id -un; pwd"]}
    return built.archive(tmp_path_factory.mktemp("image"), **settings)


@pytest.fixture(scope="module")
def roots_image(tmp_path_factory):
    """With no USER, WORKDIR or command."""
    return built.archive(tmp_path_factory.mktemp("image"))


@pytest.fixture(scope="module")
def sb(backend, image, cache):
    """Tests share it. It has not started before the first."""
    sandbox = Sandbox(backend, image=image, as_built=True)
    yield sandbox
    sandbox.close()


def said(sb, script, **options):
    return sb.shell(script, **options).check().stdout.splitlines()


def has_set_id(sb):
    return all(difference.name != "set_id" for difference in sb._core.plan.differences)


def test_it_has_the_images_user_and_workdir_from_the_first_call(sb):
    assert sb.files.read_text("a") == "text"
    assert sb.workdir == "/srv/app"
    assert said(sb, "id -u; id -G; pwd; echo $HOME $USER") == [
        str(APP),
        f"{STAFF} {DB}",
        "/srv/app",
        "/home/app app",
    ]
    assert said(sb, "id -un; echo $HOME", user="root") == ["root", "/root"]
    assert said(sb, "id -u", user=1000) == ["1000"]
    assert sb.spawn().stdout.read() == b"app\n/srv/app\n"


def test_files_have_their_owners_and_modes(sb):
    expected = {
        "/etc": "0:0 755",
        "/etc/secret": "0:0 600",
        "/opt/set-uid/cat": "0:0 4755",
        "/tmp": "0:0 1777",
        "/tmp/left": f"{DB}:{DB} 644",
        "/dev/shm": "0:0 1777",
        "/var/db": f"{DB}:{DB} 2750",
        "/var/db/alias": f"{DB}:{DB} 640",
        "/var/db/link": f"{DB}:{DB} 777",
        "/srv/app": f"{APP}:{STAFF} 755",
    }
    assert said(sb, f"stat -c '%u:%g %a' {' '.join(expected)}") == list(expected.values())
    for script in "cat /etc/secret", "touch /bin/planted", "echo >> /var/db/rows":
        assert "Permission denied" in sb.shell(script).stderr
    with pytest.raises(PermissionError):
        sb.files.read_text("/etc/secret")
    assert said(sb, "su db -c 'echo 2 >> /var/db/rows; cat /var/db/rows'", user="root") == ["1", "2"]
    assert said(sb, "chroot / cat /etc/secret", user="root") == [SECRET]


@pytest.mark.parametrize("kind", ["set-uid", "capable"])
def test_a_privileged_program_works_inside_and_cannot_open_the_agent(sb, kind):
    result = sb.exec([f"/opt/{kind}/cat", "/etc/secret"])
    assert result.stdout == (SECRET if has_set_id(sb) else "")
    assert sb.exec([f"/opt/{kind}/cat", "/proc/self/fd/0"], input="own").stdout == "own"
    for user in None, "root":
        for name in "mem", "fd/0":
            refused = sb.exec([f"/opt/{kind}/cat", f"/proc/1/{name}"], user=user, timeout=20)
            assert re.search("Permission denied|not permitted", refused.stderr)


def test_set_uid_gives_no_more_than_root_has_and_describe_says_so(sb):
    def capabilities(result):
        return next(line for line in result.check().stdout.splitlines() if line.startswith("CapPrm"))

    gained = capabilities(sb.exec(["/opt/set-uid/cat", "/proc/self/status"]))
    roots = capabilities(sb.exec(["cat", "/proc/self/status"], user="root"))
    assert (gained == roots) == has_set_id(sb)
    description = sb.describe()
    assert bin(int(roots.split()[1], 16)).count("1") == len(description.capabilities) == 10
    assert description.no_new_privs != has_set_id(sb)
    assert "set_id" in description.not_covered


def test_verify_passes(make, image, tmp_path):
    verification = make(image=image, as_built=True, mounts=[Mount(tmp_path, "/out", "rw")]).verify()
    assert verification.ok, verification
    assert "set-id files, as root" in [check.name for check in verification.checks]


def test_git_moves_a_directory_and_changes_and_snapshots_follow(make, image, tmp_path):
    sb = make(image=image, as_built=True)
    assert not sb.changes()
    said(sb, f"{GIT} init -q && {GIT} add . && {GIT} mv src lib && echo more >> a && rm b")
    changes = sb.changes()
    assert (changes.added, changes.changed) == (["/srv/app/lib/inner/c"], ["/srv/app/a"])
    assert changes.deleted == ["/srv/app/b", "/srv/app/src/inner/c"]
    assert "+textmore\ndiff --git a/b b/b\ndeleted file mode 100644\n" in changes.diff()
    said(sb, "mv /opt/capable /opt/set-uid /var/ && su db -c 'echo > /var/db/new'", user="root")
    look = "stat -c '%n %u:%g %a' . $(find * /var/* /opt | sort) /etc; /var/capable/cat /etc/secret; true"
    before = said(sb, look)
    assert {f"lib/inner {APP}:{DB} 750", f"/var/db/new {DB}:{DB} 644"} < set(before)
    assert ("/var/set-uid/cat 0:0 4755" in before) == has_set_id(sb)
    assert (SECRET in before) == has_set_id(sb)
    sb.snapshot(tmp_path / "saved")
    restored = make(image=image, as_built=True, restore=tmp_path / "saved")
    assert said(restored, look) == before
    assert not restored.changes()
    with pytest.raises(SnapshotError, match="as_built=True"):
        make(image=image, allow_root=True, workdir="/srv/app", restore=tmp_path / "saved")


def test_an_image_that_names_nothing_runs_as_root_in_the_root(make, backend, roots_image, tmp_path):
    assert Sandbox(backend, image=roots_image, as_built=True).workdir == "/"
    sb = make(image=roots_image, as_built=True)
    assert said(sb, "id -u; pwd; stat -c %u /var/db; echo > new; rm etc/secret") == ["0", "/", str(DB)]
    changes = sb.changes()
    assert (changes.added, changes.changed, changes.deleted) == (["/new"], [], ["/etc/secret"])
    with pytest.raises(PolicyError, match="neither ENTRYPOINT nor CMD"):
        sb.spawn()
    with sb.fork(memory=False) as twin:
        assert said(twin, "ls new; ls etc | grep -c secret; true") == ["new", "0"]


def test_a_plain_sandboxs_snapshot_goes_to_the_images_user(make, image, tmp_path):
    plain = make()
    plain.files.write_text("note", "kept")
    plain.snapshot(tmp_path / "saved")
    sb = make(image=image, as_built=True, workdir="/workspace", restore=tmp_path / "saved")
    assert said(sb, "pwd; stat -c %u:%g . note; cat note") == ["/workspace", *[f"{APP}:{STAFF}"] * 2, "kept"]


@pytest.mark.parametrize("which", ["image", "roots_image"])
def test_no_privileged_file_reaches_a_host_path_that_others_can_use(make, request, which, cache, tmp_path):
    for name in "out", "copied":
        (tmp_path / name).mkdir()
    mounts = [Mount(tmp_path / "out", "/home/app/out", "rw"), Mount(tmp_path / "copied", "/var/db", "copy")]
    sb = make(image=request.getfixturevalue(which), as_built=True, mounts=mounts)
    assert said(sb, "echo > /home/app/out/own && echo > /var/db/own; stat -c %u /home/app") == [str(APP)]
    sb.shell(
        "cd /home/app/out; cp -p /opt/set-uid/cat kept; cat /opt/set-uid/cat > copy; "
        "mv /opt/capable/cat moved; ln /opt/set-uid/cat linked;"
        "chmod 6755 copy own",
        user="root",
    )
    assert "CAP_SETFCAP" not in sb.describe().capabilities
    sb.files.download("/opt", tmp_path / "download")
    assert (tmp_path / "out/own").stat().st_uid == os.geteuid()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"copy", "moved", "cat"} < {path.name for path in files}
    for path in files:
        assert not path.stat().st_mode & SET_ID
        assert "security.capability" not in os.listxattr(path)
    # Even if the cache itself were opened to others.
    for path in cache.glob("images/*/sha256/*/root/**/set-uid/cat"):
        tree = next(parent for parent in path.parents if parent.parent.name == "sha256")
        assert not path.stat().st_mode & SET_ID or not tree.stat().st_mode & 0o077
        assert not path.stat().st_mode & SET_ID or path.stat().st_uid != 0


def test_a_directory_that_can_be_renamed_is_not_rebuilt(make, image):
    """Its link count would not tell, since on Btrfs every directory has one link."""
    sb = make(image=image, as_built=True, storage="disk", limits=Limits(disk="32MiB"))
    script = "mkdir -p new/inner && cd new/inner && mv ../../new ../../newer && echo > kept && pwd -P"
    assert said(sb, script) == ["/srv/app/newer/inner"]
    said(sb, f"{GIT} init -q && mv newer src/ && {GIT} add .")
    script = f"cd src/newer/inner && (cd /srv/app && {GIT} mv src lib) && pwd -P"
    assert said(sb, script) == ["/srv/app/lib/newer/inner"]
    assert said(sb, "find . -name '.isolate-*'") == []


def test_a_rename_with_no_room_loses_nothing(make, tmp_path):
    large = [archives.file(f"srv/app/src/{name}", bytes(700_000)) for name in "xyz"]
    image = built.archive(tmp_path, *large, WorkingDir="/srv/app")
    sb = make(image=image, as_built=True, limits=Limits(disk="1MiB"))
    before = said(sb, "find . -type f | sort | xargs wc -c")
    said(sb, f"{GIT} init -q && {GIT} add .")
    assert not sb.shell(f"{GIT} mv src lib").ok
    assert said(sb, "find . -type f | sort | xargs wc -c") == before


def test_without_it_spawn_still_finds_the_command_and_a_hint_points_here(make, image):
    sb = make(image=image, allow_root=True)
    assert sb.spawn().stdout.read() == b"sandbox\n/workspace\n"
    assert said(sb, "stat -c '%u %a' /opt/set-uid/cat") == ["1000 755"]
    assert "as_built=True" in sb.shell("echo > /var/db/new", user="db").hint
    said(sb, "git -C /srv/app init -q")
    assert "as_built=True" in sb.shell("git -C /srv/app status", user="root").hint
    said(sb, "git init -q /tmp/own")
    for script in "echo > /opt/new", "git -C /tmp/own status", "echo '/etc has wrong ownership'; false":
        assert "as_built" not in (sb.shell(script, user="db").hint or "")


def test_an_allowed_name_resolves_in_place_of_the_images_own_resolver(make, serve, tmp_path):
    api, theirs = serve("api.test"), archives.file("etc/resolv.conf", b"nameserver 127.0.0.9\n")
    sb = make(image=built.archive(tmp_path, theirs, User="app"), as_built=True, network=reaching(api))
    if lack := sb.describe().network["plain_tcp_lack"]:
        assert "does not set it up" in lack
        pytest.skip(lack)
    assert said(sb, f"wget -Y off -qO- {api.url}") == ["api.test"]


def test_its_root_can_debug_and_cannot_gain_the_power_to_trace_the_agent(make):
    sb = make(image=images.archive("python"), as_built=True, syscalls="debug")
    interpreter, may_ever_trace_all = sb.run("import os; os.getpid()").value, "libc.prctl(23, 19)"
    found = value_of(sb, f"os.getuid(), reach({interpreter}), reach(1), {may_ever_trace_all}")
    assert found == (0, ["file", "memory", "ptrace"], [], 0)
