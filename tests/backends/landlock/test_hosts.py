"""The hosts that this backend is for, and how it comes to be chosen on them."""

import os
import shutil
import sys

import pytest

from tests import host
from tests.backends import require
from tests.lab.test_lab import lab
from tests.support import archives, engines
from tools.runner import CACHE

SYSTEM_PYTHON = "/usr/bin/python3"
GUARDS = ["-m", "pytest", "-q", "tests/backends/landlock/test_guards.py"]
SLOWLY = ["--env", "ISOLATE_TEST_SLOWDOWN=10", "--env", "ISOLATE_TEST_REQUIRE_ALL=1"]

# What a program sees that names no backend, and then `process`.
CHOICE = """
import warnings
from isolate import *
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    try:
        with Sandbox() as sb:
            print(sb.backend, sb.run("import os; os.getuid() != 0").value)
    except BackendUnavailableError as error:
        print("refused:", error.cause)
print([warning.category.__name__ for warning in caught])
try:
    Sandbox("process").run("1").check()
except BackendUnavailableError as error:
    print("user namespace" in error.cause, "backend='landlock'" in error.remedy)
"""
STOOD_IN = ["landlock True", "['WeakerIsolationWarning']", "True True"]


def refusing(*rules):
    """The start of a program whose host answers each (call, errno, flag in the first argument) so."""
    return f"""
import errno, os, pyseccomp as s
os.environ.pop("ISOLATE_BACKEND", None)
rules = s.SyscallFilter(s.ALLOW)
for call, name, flag in {rules!r}:
    rules.add_rule(s.ERRNO(getattr(errno, name)), call, s.Arg(0, s.MASKED_EQ, flag, flag))
rules.load()
"""


NO_NAMESPACES = ("clone", "EPERM", 0x10000000)


def test_the_default_is_process_where_that_works():
    require("process")
    assert host.output_of(None, refusing() + CHOICE).splitlines() == ["process True", "[]"]


@pytest.mark.parametrize(
    ("rule", "own_interpreter"),
    [(NO_NAMESPACES, False), (NO_NAMESPACES, True), (("mount", "EACCES", 0), False)],
    ids=["forbidden", "own interpreter", "powerless"],
)
def test_it_stands_in_where_user_namespaces_are_of_no_use(available, public, rule, own_interpreter):
    options = {"python": host.own_python(public)} if own_interpreter else {}
    assert host.output_of(None, refusing(rule) + CHOICE, **options).splitlines() == STOOD_IN


def test_without_landlock_too_nothing_runs():
    script = refusing(NO_NAMESPACES, ("landlock_create_ruleset", "ENOSYS", 0)) + CHOICE
    refusal, warned, _ = host.output_of(None, script).splitlines()
    assert all(part in refusal for part in ("refused:", "user namespace", "no Landlock"))
    assert warned == "[]"


def test_a_passing_fault_is_no_reason_for_a_weaker_wall():
    lines = host.output_of(None, refusing(("clone", "ENOMEM", 0x10000000)) + CHOICE).splitlines()
    assert (lines[0].startswith("refused: The host ran short"), lines[1]) == (True, "[]")


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes a root caller")
def test_roots_code_runs_under_an_unprivileged_id_or_not_at_all(public, tmp_path):
    script = f"""
        from tests.host import plant, status
        import pathlib
        data = plant(pathlib.Path({str(public)!r}), {{"open/file": "open", "shut/file": "shut"}})
        (data / "shut").chmod(0o700)
        for mount in (Mount(data / "shut"), Mount(data / "open", mode="rw")):
            try:
                Sandbox(backend, mounts=[mount])
            except UnsupportedError as error:
                print("mode='copy'" in str(error))
        mounts = [Mount(data / "open"), Mount(data / "shut", "/workspace", "copy")]
        with Sandbox(backend, mounts=mounts) as sb:
            print(sb.shell(f"cat {{data}}/open/file file").stdout)
            print(sb.verify().ok)
            agent = status(sb.describe().host_pids[0])
            for facts in (agent, status(agent["PPid"][0])):
                print("0" in facts["Uid"] + facts["Gid"] + facts["Groups"], int(facts["CapPrm"][0], 16))
        print(os.path.exists(sb.workdir))
    """
    expected = ["True", "True", "openshut", "True", "False 0", "False 0", "False"]
    assert host.output_of("landlock", script, python=SYSTEM_PYTHON).splitlines() == expected

    script = """
        try:
            Sandbox(backend)
        except BackendUnavailableError as error:
            print(error)
    """
    tmp_path.chmod(0o700)
    cause, remedy = host.output_of("landlock", script, python=host.own_python(tmp_path)).split("Remedy")
    assert ("is closed to other users" in cause, "ordinary user" in remedy) == (True, True)


@pytest.fixture(scope="module")
def in_docker(available, tmp_path_factory):
    """Run this Python in a container with Docker's default settings."""
    prefixes = {sys.prefix, sys.base_prefix}
    if os.geteuid() == 0 or any(os.stat(prefix).st_mode & 0o005 != 0o005 for prefix in prefixes):
        pytest.skip("a rootless engine's users have to be able to read this Python")
    checkout = tmp_path_factory.mktemp("checkout")
    checkout.chmod(0o755)
    for name in ("isolate", "tests", "tools"):
        shutil.copytree(host.CHECKOUT / name, checkout / name)
    shutil.copy(host.CHECKOUT / "pyproject.toml", checkout)
    links = (archives.symlink(name, f"usr/{name}") for name in ("bin", "sbin", "lib", "lib64"))
    skeleton = archives.tar(archives.directory("tmp", 0o1777), *links)
    shared = {"/usr", "/etc/ld.so.cache", "/etc/alternatives", *prefixes}
    binds = [f"{checkout}:/checkout:ro", *(f"{path}:{path}:ro" for path in shared)]
    with engines.running("docker") as engine, engine.client() as api:
        api.import_image_from_data(skeleton, repository="skeleton")

        def run(user, *arguments, **more):
            settings = api.create_host_config(binds=binds, network_mode="none", **more)
            container = api.create_container(
                "skeleton",
                [sys.executable, *arguments],
                user=user,
                working_dir="/checkout",
                environment={"ISOLATE_TEST_REQUIRE_ALL": "1"},
                host_config=settings,
            )
            try:
                api.start(container)
                return api.wait(container, timeout=110)["StatusCode"], api.logs(container).decode()
            finally:
                api.remove_container(container, force=True)

        yield run


@pytest.mark.parametrize("user", ["0", "1000"])
def test_it_stands_in_under_dockers_default_profile(in_docker, user):
    status, output = in_docker(user, "-c", CHOICE)
    assert (status, output.splitlines()) == (0, STOOD_IN)


def test_verify_passes_for_root_under_dockers_default_profile(in_docker):
    status, output = in_docker("0", "-m", "isolate", "verify", "--backend", "landlock")
    assert status == 0, output


def test_a_root_that_cannot_give_up_its_id_is_refused(in_docker):
    assert "refused:" in in_docker("0", "-c", CHOICE, cap_drop=["SETUID"])[1]


def test_its_guards_hold_under_dockers_default_profile(in_docker):
    status, output = in_docker("1000", *GUARDS, "-p", "no:cacheprovider")
    assert (status, "skipped" in output) == (0, False), output


# Without pytest, whose start alone takes too long there. These are what ABI 2 leaves to the second filter.
ON_AN_OLD_KERNEL = """
import os, select, socket, subprocess, tempfile
from isolate import Mount, Sandbox
os.chdir(tempfile.mkdtemp())
with open("file", "w") as file:
    file.write("text")
canary = subprocess.Popen(["sleep", "300"])
with Sandbox("landlock", mounts=[Mount(".")]) as sb:
    print(sb.describe().landlock["abi"])
    listener = socket.create_server("socket", family=socket.AF_UNIX)
    probe = f'''
import contextlib, os, _socket as s
for attempt in (
    lambda: os.truncate("{os.getcwd()}/file", 0),
    lambda: os.kill({canary.pid}, 9),
    lambda: s.socket(s.AF_UNIX).connect("{os.getcwd()}/socket"),
):
    with contextlib.suppress(OSError):
        attempt()
'''
    sb.run(probe).check()
    print(os.path.getsize("file"), canary.poll(), len(select.select([listener], [], [], 0)[0]))
exec(probe)
print(os.path.getsize("file"), canary.wait(), len(select.select([listener], [], [], 0)[0]))
"""


@pytest.mark.lab
@pytest.mark.timeout(900)
def test_it_holds_on_a_kernel_with_an_old_landlock():
    done = lab("--user", "--no-cgroup", "--", "python", "-c", ON_AN_OLD_KERNEL)
    assert done.stdout.decode().splitlines() == ["2", "4 None 0", "0 -9 1"], done.stderr.decode()


@pytest.mark.lab_full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("options", [[], ["--no-cgroup"]], ids=["cgroup", "watchdog"])
def test_the_whole_suite_passes_on_a_kernel_with_an_old_landlock(options):
    tests = ["tests/backends/landlock/test_life.py", "tests/conformance", "--timeout=900"]
    options = ["--user", "--timeout", "3400", "--env", "ISOLATE_TEST_BACKENDS=landlock", *SLOWLY, *options]
    done = lab(*options, f"--share={CACHE}", "--", "python", *GUARDS, *tests)
    assert done.returncode == 0, done.stdout.decode()
