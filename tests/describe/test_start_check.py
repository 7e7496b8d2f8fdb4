"""The read-back at every start refuses a wall that is not as its backend claims."""

import contextlib
import os
import subprocess
import sys

import attrs
import pytest

from isolate import BackendUnavailableError, Limits, Mount, Policy, PolicyError, Sandbox, UnsupportedError
from isolate.backends import Gvisor, Process
from isolate.backends.base import Wall
from isolate.linux import idmap, namespaces
from isolate.linux.cgroups import CgroupParent
from isolate.linux.lsm import is_confining
from tests import host
from tests.backends import require
from tests.support.layers import removing
from tests.waiting import eventually

_NO_FILTER = "install_filter = lambda program: None"
_FAULTS = {
    "no seccomp filter": lambda layers: layers.agent(_NO_FILTER),
    "kept capabilities": lambda layers: layers.agent("keep_only_capabilities = lambda kept: None"),
    # Without it only a capable process may take a filter, so that goes too.
    "no_new_privs": lambda layers: (
        layers.landlock(),
        layers.agent(f"libc.PR_SET_NO_NEW_PRIVS = libc.PR_SET_DUMPABLE; {_NO_FILTER}"),
    ),
    r"namespaces \(ipc\)": lambda layers: layers.namespace(namespaces.CLONE_NEWIPC),
    r"namespaces \(net\)": lambda layers: layers.network_namespace(),
    "not read-only mounts: /data": lambda layers: layers.read_only(),
    "limits.disk": lambda layers: layers.storage_size(),
}


@pytest.fixture(scope="module", autouse=True)
def usual():
    with Sandbox(require("process")) as sb:
        return sb.describe()


def assert_refused(fault, tmp_path, backend="process"):
    sb = Sandbox(backend, mounts=[Mount(tmp_path, "/data"), Mount(tmp_path, "/out", "rw")])
    with pytest.raises(BackendUnavailableError, match=f"not as it claims.*{fault}"):
        sb.run("open('/out/ran', 'w')")
    assert host.contents(tmp_path) == {}
    assert host.cgroups_named(sb.id) == []


@pytest.mark.parametrize("fault", _FAULTS)
def test_a_missing_layer_stops_the_start(fault, tmp_path):
    with removing() as layers:
        _FAULTS[fault](layers)
        assert_refused(fault, tmp_path)


def test_a_limit_that_nothing_holds_stops_the_start(usual, tmp_path):
    with removing() as layers:
        if usual.limits["processes"]["mechanism"] == "rlimit":
            layers.process_limit()
            assert_refused("no resource limit holds limits.processes", tmp_path)
        else:
            layers.cgroup()
            assert_refused("no cgroup holds limits.(memory|processes)", tmp_path)


def test_landlock_that_was_not_applied_stops_the_start(usual, tmp_path):
    if not usual.landlock:
        pytest.skip("this kernel has no Landlock")
    with removing() as layers:
        layers.agent("landlock.restrict = lambda **arguments: None")
        assert_refused("Landlock was not applied", tmp_path)


def test_root_of_the_host_stops_the_start(tmp_path):
    if not idmap.is_privileged():
        pytest.skip("only root can map root")
    with removing() as layers:
        layers.launch_spec(lambda plan: attrs.evolve(plan, ids=idmap.IdMap(idmap.Ids(0), idmap.Ids(0))))
        assert_refused("root of the host", tmp_path)


@pytest.mark.parametrize(
    ("base", "claim", "fault"),
    [
        (Process, lambda wall: {"pid": 2**22 + 1}, "cannot be read back"),
        (Gvisor, lambda wall: {"runtime": lambda: wall.pid}, "runtime on the host has no seccomp filter"),
    ],
)
def test_a_false_claim_stops_the_start(tmp_path, base, claim, fault):
    class Mistaken:
        name = require(base.name)

        def launch(self, plan, cleanup):
            guest = base().launch(plan, cleanup)
            return attrs.evolve(guest, wall=attrs.evolve(guest.wall, **claim(guest.wall)))

    assert_refused(fault, tmp_path, Mistaken())


def test_a_runtime_that_is_the_first_process_may_have_its_filter_before_the_check():
    def filters(pid):
        return int(host.status(pid)["Seccomp_filters"][0])

    def filtered_sentry(wall):
        with contextlib.suppress(OSError):
            return filters(pid := wall.runtime()) > filters(wall.pid) and pid

    class ThroughAnEngine:
        name = require("gvisor")

        def launch(self, plan, cleanup):
            guest = Gvisor().launch(plan, cleanup)
            sentry = eventually(lambda: filtered_sentry(guest.wall))
            return attrs.evolve(guest, wall=Wall(pid=sentry, runtime=lambda: sentry, kernel="user-space"))

    with Sandbox(ThroughAnEngine()) as sb:
        assert sb.run("6 * 7").value == 42


def test_inside_another_kernel_the_agents_report_is_checked(tmp_path):
    backend = require("gvisor")
    with removing() as layers:
        layers.agent(_NO_FILTER)
        assert_refused("no seccomp filter", tmp_path, backend)


def test_a_filter_inherited_from_the_caller_does_not_count():
    script = f"""
        import struct
        from isolate.guest import confine
        from isolate.shared import libc
        from tests.support.layers import removing
        libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
        confine.install_filter(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
        with Sandbox(backend) as sb:
            print(sb.describe().seccomp["active"])
        with removing() as layers:
            layers.agent({_NO_FILTER!r})
            try:
                Sandbox(backend).run("1")
            except BackendUnavailableError as error:
                print(error.cause)
    """
    control, refusal = host.output_of("process", script).splitlines()
    assert control == "True"
    assert "no seccomp filter" in refusal


def test_a_proc_that_hides_processes_is_no_obstacle():
    """The caller is root of a user namespace, with a /proc of its own and no power to trace the agent."""
    code = (
        "from isolate import Sandbox\n"
        "with Sandbox('process') as sb: print(sb.describe().sources['seccomp'], sb.run('6 * 7').value)"
    )
    script = 'mount -t proc -o hidepid=ptraceable proc /proc && exec "$@"'
    argv = ["unshare", "-rmpf", "sh", "-c", script, "sh", sys.executable, "-c", code]
    done = subprocess.run(argv, capture_output=True, text=True, cwd=host.CHECKOUT)
    assert done.stdout == "host 42\n", done.stderr


def test_require_cgroup_refuses_the_watchdog(usual):
    if "cgroup" in usual.layers:
        with Sandbox("process", require={"cgroup"}) as sb:
            assert sb.describe().limits["memory"]["cgroup"]
    with removing() as layers:
        layers.patch.setattr(CgroupParent, "create", lambda *arguments, **limits: None)
        with pytest.raises(UnsupportedError, match=r"require: .* cgroup\. .*ISOLATE_CGROUP"):
            Sandbox("process", require={"cgroup"}, limits=Limits(memory="1GiB")).run("1")


def test_require_is_read_from_a_file_and_checked(tmp_path):
    (tmp_path / "policy.toml").write_text('require = ["cgroup", "landlock"]')
    assert Policy.from_file(tmp_path / "policy.toml") == Policy(require={"landlock", "cgroup"})
    with pytest.raises(PolicyError, match="Did you mean 'cgroup'"):
        Policy(require={"cgroups"})
    with pytest.raises(PolicyError, match="expected a list"):
        Policy(require="cgroup")


def test_only_an_enforced_label_confines():
    assert is_confining("isolate (enforce)")
    idle = [None, "unconfined", "isolate (complain)", "podman (unconfined)", "system_u:system_r:spc_t:s0"]
    assert not any(map(is_confining, idle))
    assert os.path.exists("/sys/fs/selinux/enforce") or not is_confining("kernel")
