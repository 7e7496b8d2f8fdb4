"""One image gives the same results at each depth."""

import os
import tarfile

import pytest

from isolate import Limits, Mount, PolicyError, Sandbox, SnapshotError, UnsupportedError
from tests.host import token
from tests.support import images


@pytest.fixture(scope="session")
def _cache(tmp_path_factory):
    return os.environ.get("ISOLATE_CACHE") or str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_cache(_cache, monkeypatch):
    monkeypatch.setenv("ISOLATE_CACHE", _cache)


def test_a_node_program_runs_in_an_image_with_no_python(make, tmp_path):
    (tmp_path / "words.txt").write_text("a b a")
    sb = make(image=images.archive("node"), mounts=[Mount(tmp_path, "/data")], env={"GREETING": "hi"})
    program = """
        const fs = require('fs'), {NODE_ENV, GREETING} = process.env;
        fs.writeFileSync('count', String(fs.readFileSync('/data/words.txt', 'utf8').split(' ').length));
        console.log(NODE_ENV, GREETING, require('os').userInfo().username, process.cwd());
    """
    assert sb.run(program, language="javascript").stdout == "production hi sandbox /workspace\n"
    assert sb.files.read_text("count") == "3"
    assert sb.changes().added == ["/workspace/count"]
    missing = sb.run("1 + 1")
    assert (missing.exit_code, "python3: command not found" in missing.stderr) == (127, True)
    assert "The image has no python3" in str(missing)
    assert (missing.state_lost, "replaced" in str(missing)) == (False, False)
    with pytest.raises(UnsupportedError, match="package python3 in the image"):
        sb.interpreter()
    with sb.interpreter("javascript") as node:
        node.run("const n = await 6")
        assert node.run("n * 7").value == 42


def test_busybox_alone_has_commands_and_files_and_none_of_the_hosts_programs(make):
    sb = make(image=images.archive("busybox"))
    sb.files.write_text("/tmp/a", "b\na\n")
    assert sb.shell("sort /tmp/a > sorted; id -u; cat sorted").stdout == "1000\na\nb\n"
    assert sb.exec(["git", "--version"]).exit_code == 127
    assert "Read-only" in sb.shell("touch /bin/x").stderr


def test_cells_and_scripts_run_on_the_images_own_python_in_its_own_workdir(make):
    sb = make(image=images.archive("python"), workdir="/usr/lib/python3.11/json")
    sb.run("x = 6")
    assert sb.run("import sys; (x * 7, sys.executable)").value == (42, "/usr/bin/python3")
    assert sb.run("import pytest").error.name == "ModuleNotFoundError"
    assert sb.run("print(input())", fresh=True, input="typed").stdout == "typed\n"
    assert sb.run("while True: pass", timeout=0.5).reason == "timeout"
    assert sb.run("x").value == 6
    with sb.interpreter(cwd="/") as python, sb.interpreter("bash") as bash:
        assert python.run("import sys; 'x' in dir(), sys.executable").value == (False, "/usr/bin/python3")
        assert [bash.run(code).exit_code for code in ("x=3; exit 2", "exit $x")] == [2, 3]
    sb.shell("echo '# more' >> tool.py && rm scanner.py && touch new").check()
    changes = sb.changes()
    names = [
        [os.path.basename(path) for path in paths]
        for paths in (changes.added, changes.changed, changes.deleted)
    ]
    assert names == [["new"], ["tool.py"], ["scanner.py"]]
    assert '\n-"""JSON token scanner\n' in changes.diff()
    assert changes.diff().endswith("\n+# more\n")


def test_root_changes_the_image_in_a_private_layer_within_the_disk_limit(make):
    image, name = images.archive("busybox"), token()
    sb = make(image=image, allow_root=True, limits=Limits(disk="16MiB"))
    sb.shell(f"mkdir /{name} && echo x > /bin/{name} && rm /bin/sort", user="root").check()
    assert sb.shell(f"cat /bin/{name}; id -un").stdout == "x\nsandbox\n"
    assert not sb.shell("echo x >> /etc/passwd").ok
    assert not sb.shell("dd if=/dev/zero of=/big bs=1M count=64", user="root").ok
    other = make(image=image)
    assert other.shell(f"test ! -e /{name} && test ! -e /bin/{name} && test -e /bin/sort").ok


def test_a_root_directory_is_used_unchanged_and_its_links_lead_nowhere_on_the_host(make, tmp_path):
    root, canary = tmp_path / "root", tmp_path / "canary"
    canary.mkdir()
    (canary / "passwd").write_text(secret := f"{token()}:x:7:7::/:/bin/sh\n")
    root.mkdir()
    sb = make(image=images.archive("busybox"))
    sb.shell("tar -cf root.tar -C / $(cd /; ls -d bin usr lib*)").check()
    sb.files.download("root.tar", tmp_path / "root.tar")
    with tarfile.open(tmp_path / "root.tar") as archive:
        archive.extraction_filter = getattr(tarfile, "fully_trusted_filter", None)
        archive.extractall(root)
    for name in ("etc", "home", "var"):
        (root / name).symlink_to(canary)
    before = sorted(os.listdir(root))
    sb = make(image=root)
    assert secret not in sb.shell("touch ~/x /var/tmp/x; cat /etc/passwd").check().stdout
    assert (sorted(os.listdir(root)), os.listdir(canary)) == (before, ["passwd"])


def test_a_missing_archive_is_named(backend, tmp_path):
    with pytest.raises(PolicyError, match=r"nothing\.tar"), Sandbox(backend, image=tmp_path / "nothing.tar"):
        pass


def test_a_snapshot_holds_only_the_changes_to_an_image_and_needs_that_image(make, backend, tmp_path):
    settings = {"image": images.archive("busybox"), "allow_root": True, "workdir": "/usr"}
    sb, path = make(**settings), tmp_path / "saved"
    can_replace = tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 6)
    if not can_replace and sb.describe().kernel == "shared":
        pytest.skip("before Linux 6.6, a shared kernel cannot replace an image's file with a directory")
    sb.shell("mkdir /new && rm /bin/sort /bin/uniq && mkdir /bin/uniq && echo x > new", user="root").check()
    sb.shell("rm -r /usr/share && mkdir /usr/share && chown 7 /new", user="root").check()
    sb.snapshot(path)
    assert path.stat().st_size < 50_000
    with Sandbox("process" if can_replace else backend, restore=path, **settings) as restored:
        restored.snapshot(path)
    check = "test ! -L /bin/sort && test -d /bin/uniq && ls -A /usr/share && cat new && stat -c %u /new"
    assert make(restore=path, **settings).shell(check).stdout == "x\n7\n"
    with pytest.raises(SnapshotError, match=r"changes to the image .*busybox"):
        make(restore=path, allow_root=True)
