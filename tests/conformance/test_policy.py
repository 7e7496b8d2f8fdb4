import contextlib
import os
import select
import tempfile

import attrs
import pytest

from isolate import Limits, Mount, Policy, PolicyError, Secret, UnsupportedError
from isolate.policy.policy import LAYERS
from tests.host import plant, succeeding, token
from tests.support import built, nvidia
from tests.support.index import Index
from tests.support.servers import reaching, serving
from tests.waiting import seconds


def check_mounts(make, tmp_path):
    sb = make(mounts=[Mount(plant(tmp_path, {"file": "text"}), "/data")])
    assert sb.files.read_text("/data/file") == "text"


def check_workdir(make, tmp_path):
    sb = make(workdir="/srv/my job")
    sb.files.write_text("file", "text")
    assert sb.shell("pwd; cat file").stdout == "/srv/my job\ntext"
    assert sb.run("import os; os.getcwd()").value == sb.workdir == "/srv/my job"
    assert sb.changes().added == ["/srv/my job/file"]


def check_env(make, tmp_path):
    sb = make(env={"GREETING": "é = \n", "HOME": "/tmp", "PYTHONHASHSEED": "0"})
    assert sb.shell('printf %s "$GREETING" ~ $MORE', env={"MORE": "!"}).stdout == "é = \n/tmp!"
    code = "import os, sys; os.environ['GREETING'], 'MORE' in os.environ, sys.flags.hash_randomization"
    assert sb.run(code).value == ("é = \n", False, 0)


def check_network(make, tmp_path):
    with serving("api.test") as api:
        assert make(network=reaching(api)).exec(["curl", "-s", api.url]).stdout == "api.test"


def check_secrets(make, tmp_path):
    with serving("api.test") as api:
        sb = make(network=reaching(api), secrets=[Secret("KEY", "value", hosts=[api.entry])])
        assert "value" not in sb.shell(f'curl -s -H "Key: $KEY" {api.url}; echo $KEY').stdout
        assert api.seen[0].headers["Key"] == "value"


def check_limits(make, tmp_path):
    sb = make(limits=Limits(disk="1MiB"))
    writes = [f"head -c {size} /dev/zero > file" for size in ("500K", "2M")]
    assert succeeding(sb, writes) == writes[:1]


def check_storage(make, tmp_path):
    sb = make(storage="disk")
    sb.files.write_text("file", "text")
    assert (sb.shell("cat file").stdout, sb.describe().storage) == ("text", "disk")


_SYSCALLS = """
import asyncio, os, socket, subprocess
def works(attempt):
    try:
        attempt()
    except OSError:
        return False
    return True
[
    works(lambda: os.waitpid(os.fork() or os._exit(0), 0)),
    works(lambda: subprocess.run(["true"])),
    works(lambda: socket.socket().close()),
    works(lambda: asyncio.run(asyncio.to_thread(int))),
]
"""


def check_syscalls(make, tmp_path):
    sb = make(syscalls="strict")
    assert sb.run(_SYSCALLS).value == [False, False, False, True]
    assert sb.run(f"{_SYSCALLS}assert not works(socket.socket)", fresh=True).ok
    assert sb.exec(["echo", "one"]).stdout == "one\n"
    assert not sb.exec(["sh", "-c", "true & wait"]).ok
    sb.files.write_text("file", "text")
    assert sb.files.read_text("file") == "text"


def check_allow_root(make, tmp_path):
    kept = plant(tmp_path / "kept", {"file": "text"})
    shared = plant(tmp_path / "shared", {})
    shared.chmod(0o777)
    sb = make(allow_root=True, mounts=[Mount(kept, "/kept"), Mount(shared, "/shared", "rw")])
    assert sb.shell("id -un; touch /shared/own").stdout == "sandbox\n"
    assert sb.shell("id -u; echo ~", user="root").stdout == "0\n/root\n"
    assert sb.exec(["id", "-u"], user=4321).stdout == "4321\n"
    too_long_for_an_argument = "stat -c %U $BASH_SOURCE #" + "x" * 200_000
    before = sb.files.list("/tmp")  # the way to the caller's Python, if that lies there
    assert sb.shell(too_long_for_an_argument, user="root").stdout == "root\n"
    assert sb.files.list("/tmp") == before
    assert "unknown user" in sb.exec(["true"], user="absent").stderr

    roots = ["echo ann:x:1500:1500::/home/ann:/bin/sh >> /etc/passwd", "install -d -o ann -m 700 /home/ann"]
    nobodys = ["touch /usr/new", "echo x > /kept/file", "mount -o remount,rw /kept", "touch /dev/new"]
    assert succeeding(sb, roots) == []
    assert succeeding(sb, roots + nobodys, user="root") == roots
    sb.files.write_text("/home/ann/note", "private", user="ann")
    assert sb.shell("cat ~/note > /dev/stdout", user="ann").stdout == "private"
    assert sb.files.read_text("/home/ann/note", user="root") == "private"
    with pytest.raises(PermissionError):
        sb.files.read_text("/home/ann/note")

    added = sb.shell("adduser --comment Bo --disabled-password bo && su bo -c 'cd && pwd'", user="root")
    assert (added.stdout.splitlines()[-1], added.stderr) == ("/home/bo", "")
    assert not sb.shell("su bo -c true").ok

    sb.shell("touch /shared/roots; chmod 4755 /shared/roots", user="root")
    assert (shared / "own").stat().st_uid == os.geteuid()
    assert not (shared / "roots").stat().st_mode & 0o6000
    assert (shared / "roots").stat().st_uid != 0
    assert (kept / "file").read_text() == "text"


def check_allow_install(make, tmp_path):
    with serving("index.test") as server, pytest.MonkeyPatch.context() as patch:
        index = Index(server)
        index.use(patch)
        patch.setenv("ISOLATE_CACHE", str(tmp_path))
        index.add("otter", "1.0")
        assert "allow_install=True" in make().run("%pip install otter").error.message
        assert server.seen == []
        result = make(allow_install=True).run("%pip install -q otter\nimport otter\notter.VERSION")
        assert (result.stdout, result.value) == ("Successfully installed otter-1.0\n", "1.0")


def check_devices(make, tmp_path):
    """The device is a terminal of the test's own, under a name that any user can make beneath /dev."""
    with contextlib.ExitStack() as stack:
        master, terminal = os.openpty()
        stack.callback(os.close, master)
        stack.callback(os.close, terminal)
        os.fchmod(terminal, 0o666)
        device = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")) + "/device"
        os.symlink(os.ttyname(terminal), device)
        canary = token()
        sb = make(devices=[device])
        assert succeeding(sb, [f"printf {canary} > {device}", f"chmod 600 {device}"])
        assert select.select([master], [], [], seconds(10))[0]
        assert os.read(master, 100).decode() == canary
        assert os.fstat(terminal).st_mode & 0o777 == 0o666


def check_gpus(make, tmp_path):
    with nvidia.driver():
        assert make(gpus=[0]).exec(["nvidia-smi"]).stdout == "made-up smi\n"


def check_as_built(make, tmp_path):
    with pytest.raises(PolicyError, match="as_built: there is no image"):
        make(as_built=True)
    with pytest.MonkeyPatch.context() as patch, built.cache(tmp_path / "cache", patch):
        sb = make(image=built.archive(tmp_path, User="db:staff"), as_built=True)
        assert sb.shell("id -un; id -Gn; stat -c %a /var/db").stdout == "db\nstaff\n2750\n"
        sb.close()


def check_require(make, tmp_path):
    given = make(require={"seccomp"}).describe().layers
    assert make(require=given).run("1").ok
    for layer in set(LAYERS).difference(given).intersection({"landlock", "own_kernel"}):
        with pytest.raises(UnsupportedError, match=f"require: .* does not give {layer}"):
            make(require={"seccomp", layer})


def check_apparmor(make, tmp_path):
    make(apparmor=f"absent-{token()}")
    pytest.fail("It ran under a profile that is not loaded. tests/mac has the loaded ones, in the lab.")


def check_selinux(make, tmp_path):
    make(selinux=f"absent_{token()}_t")
    pytest.fail("It ran under a type that no policy has. tests/mac has the real one, in the lab.")


@pytest.mark.parametrize("field", [field.alias for field in attrs.fields(Policy)])
def test_each_field_is_honoured_or_refused_by_name(make, tmp_path, field):
    """A new field of `Policy` fails here until it has a `check_` function."""
    refusals = []

    def make_or_note(**arguments):
        try:
            return make(**arguments)
        except UnsupportedError as error:
            refusals.append(error)
            raise

    with contextlib.suppress(UnsupportedError):
        globals()[f"check_{field}"](make_or_note, tmp_path)
        return
    names = (field, "image") if field == "as_built" else field  # which is nothing without an image
    assert [str(error).startswith(names) for error in refusals] == [True]


@pytest.mark.unless_different("paths", "identity", "loopback")
def test_the_defaults(sb):
    assert sb.shell("id -un; pwd; hostname").stdout.split() == ["sandbox", "/workspace", "sandbox"]
    assert sb.run(_SYSCALLS).value == [True] * 4
    with pytest.raises(PolicyError, match="allow_root"):
        sb.exec(["true"], user="root")


def test_only_the_promised_directories_can_be_written(sb, tmp, differences):
    name = token()
    shared = [tmp] if "tmp" in differences else ["/tmp", "/var/tmp"]
    allowed = [f"touch {path}/{name}" for path in (".", "~", *shared, "/dev/shm")]
    allowed += [f"mkdir -p ~/.cache/{name}"]
    places = ("", "/etc", "/usr", "/home", "/var", "/dev", "/dev/net", '"$(dirname "$(command -v python)")"')
    assert succeeding(sb, allowed + [f"touch {path}/{name}" for path in places]) == allowed
