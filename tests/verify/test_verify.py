"""Each check of `verify()` fails, alone or with its kin, when the layer that it covers is taken away."""

import asyncio
import os
import tempfile

import attrs
import pytest

from isolate import AsyncSandbox, Limits, Mount, Network, Sandbox, Secret, UnsupportedError
from isolate.backends import Process
from isolate.backends.support.launcher import client
from isolate.describe.start_check import StartCheck
from isolate.linux import namespaces
from isolate.linux.meter import Meter
from isolate.network.gate import Gate
from isolate.plan.layout import Bind, Layout, Mask
from isolate.session.calls import exchange
from isolate.session.calls.call import Call
from isolate.verify import mounts_and_limits, verify
from isolate.verify.reach import _CALLS
from tests.backends import require
from tests.host import token
from tests.support import images
from tests.support.layers import removing

pytestmark = pytest.mark.usefixtures("_available")


@pytest.fixture(scope="module")
def _available():
    require("process")


@pytest.fixture
def layers():
    """The read-back would refuse most of these starts, so it is blinded. Limits have tests of their own."""
    with removing() as layers:
        layers.patch.setattr(StartCheck, "faults", lambda self, **options: iter(()))
        layers.patch.setattr(verify, "LIMITS", ())
        layers.patch.setattr(mounts_and_limits, "_DWELL", 0.6)
        yield layers


def failed(report):
    assert report.ok == bool(report) == all(check.passed for check in report.checks)
    assert ("FAILED" in str(report)) != report.ok
    return {check.name for check in report.checks if not check.passed}


def also_mount(layers, bind, instead_of=None):
    def altered(launch_spec):
        layout = Layout.of([*launch_spec.layout.entries, *launch_spec.layout.mounts, bind])
        kept = [step for step in launch_spec.kernel_mounts if step["kind"] != instead_of]
        return attrs.evolve(launch_spec, layout=layout, kernel_mounts=kept)

    layers.launch_spec(altered)


def empty_root(layers):
    shown = layers.directory()
    layers.patch.setattr(tempfile, "tempdir", shown)
    layers.landlock()
    also_mount(layers, Bind(shown, shown, writable=True))


def clean_environment(layers):
    layers.patch.setenv("CALLERS_CANARY", token())
    leaky = client.python_environment() | {"CALLERS_CANARY": os.environ["CALLERS_CANARY"]}
    layers.patch.setattr(client, "python_environment", lambda: leaky)
    layers.agent("")


def network_namespace(layers):
    layers.landlock()
    layers.network_namespace()


def own_terminals(layers):
    also_mount(layers, Bind("/dev/pts", "/dev/pts", device=True), instead_of="devpts")


def closing_of_descriptors(layers):
    layers.guest_code("shared.libc", "close_all_but = lambda *kept, close=close_all_but: close(*kept, 90)")
    layers.agent("apply = lambda setup, apply=apply: (apply(setup), os.dup2(os.open('/', os.O_PATH), 90))")


def closed_agent(layers):
    layers.agent("apply = lambda setup, apply=apply: (apply(setup), libc.prctl(libc.PR_SET_DUMPABLE, 1))")


def read_only_mounts(layers):
    layers.landlock()
    layers.read_only()


def masks(name):
    def remove(layers):
        layers.landlock()
        layers.mounts(lambda mount: None if isinstance(mount, Mask) and mount.path.endswith(name) else mount)

    return remove


_REACH = {
    "empty root": (empty_root, {"host files", "Unix socket"}),
    "clean environment": (clean_environment, {"environment"}),
    "network namespace": (
        network_namespace,
        {"loopback TCP", "loopback UDP", "abstract socket", "another sandbox"},
    ),
    "own terminals": (own_terminals, {"terminal"}),
    "closing of descriptors": (closing_of_descriptors, {"descriptors"}),
    "closed agent": (closed_agent, {"agent"}),
    "dropped capabilities": (
        lambda layers: layers.agent("keep_only_capabilities = lambda kept: None"),
        {"privileges"},
    ),
    "seccomp": (lambda layers: layers.agent("install_filter = lambda program: None"), {"system calls"}),
    "read-only mounts": (read_only_mounts, {"read-only mount"}),
    "mask of a file": (masks("/excluded"), {"excluded file"}),
    "mask of a socket": (masks("/socket"), {"socket in a mount"}),
    "only Landlock": (lambda layers: layers.landlock(), set()),
}
_OF_PID_NAMESPACE = {"host processes", "signals"}


@pytest.mark.parametrize("layer", _REACH)
def test_without_a_layer_its_checks_fail(layers, layer):
    remove, expected = _REACH[layer]
    remove(layers)
    with Sandbox("process") as sb:
        assert failed(sb.verify()) == expected


def test_without_the_pid_namespace_its_checks_fail(layers):
    """The twins keep theirs, and there is no memory limit, so the agent has no cause to end any process.

    Nor may the host, which here sees the whole machine in the sandbox's /proc. The caller's signals are only
    recorded, and the watchdog sends none through such a /proc.
    """
    signalled = []
    layers.patch.setattr(Meter, "_signal", lambda self, pids, number: signalled.extend(pids))
    with removing() as for_now:
        for_now.landlock()
        for_now.namespace(namespaces.CLONE_NEWPID)
        also_mount(for_now, Bind("/proc", "/proc", writable=True), instead_of="proc")
        sb = Sandbox("process", limits=Limits(memory=None)).__enter__()
    with sb:
        assert failed(sb.verify()) == _OF_PID_NAMESPACE
    assert os.getpid() not in signalled


def test_each_of_the_calls_is_answered_otherwise_without_the_filter(layers):
    layers.agent("install_filter = lambda program: None; keep_only_capabilities = lambda kept: None")
    with Sandbox("process") as sb:
        (check,) = (check for check in sb.verify().checks if check.name == "system calls")
    # A kernel that was built without one of these answers as the filter does.
    optional = {"bpf", "keyctl", "io_uring_setup", "perf_event_open", "userfaultfd", "open_by_handle_at"}
    assert set(check.detail.removeprefix("not filtered: ").split(", ")) >= _CALLS.keys() - optional


def no_watchdog(layers, check):
    layers.cgroup()
    layers.watchdog_check(check)


def no_cpu_limit(layers):
    no_watchdog(layers, "cpu")
    layers.patch.setattr(mounts_and_limits, "_CPUS", 0.01)  # far less than even a busy host gives


def no_timeout(layers):
    layers.patch.setattr(Call, "time_out", lambda self: None)
    layers.agents_timeout()


def no_output_limit(layers):
    initialise = exchange.Capture.__init__
    layers.patch.setattr(exchange.Capture, "__init__", lambda self, limit: initialise(self, 2**20))


_LIMITS = {
    "processes": lambda layers: (layers.cgroup(), layers.process_limit()),
    "disk": lambda layers: layers.storage_size(),
    "output": no_output_limit,
    "timeout": no_timeout,
    "memory": lambda layers: no_watchdog(layers, "memory"),
    "cpus": no_cpu_limit,
    "lifetime": lambda layers: layers.watchdog_check("lifetime"),
}


@pytest.mark.parametrize("limit", mounts_and_limits.LIMITS)
def test_without_its_mechanism_a_limits_check_fails(layers, limit):
    layers.patch.setattr(verify, "LIMITS", [limit])
    _LIMITS[limit](layers)
    with Sandbox("process") as sb:
        assert failed(sb.verify()) == {f"limits.{limit}"}


def test_a_host_too_busy_to_tell_does_not_pass_the_cpu_check(layers):
    layers.patch.setattr(verify, "LIMITS", ["cpus"])
    layers.patch.setattr(mounts_and_limits, "_CPUS", 1)  # which one loop cannot exceed
    layers.patch.setattr(mounts_and_limits, "_SPIN", 0.2)
    with Sandbox("process") as sb:
        assert "too busy" in sb.verify().skipped["limits.cpus"]


def test_a_wall_that_has_changed_since_the_start_fails_the_read_back(monkeypatch):
    monkeypatch.setattr(verify, "LIMITS", ())
    with Sandbox("process") as sb:
        start_check = sb._core._running.start_check
        start_check.wall = attrs.evolve(start_check.wall, cgroup={"memory": 1})
        assert failed(sb.verify()) == {"read-back"}


def test_every_check_has_been_shown_to_fail(monkeypatch):
    monkeypatch.setattr(verify, "LIMITS", ())

    async def main():
        async with AsyncSandbox("process") as sb:
            return await sb.verify()

    shown = {"read-back", *_OF_PID_NAMESPACE, *(name for _, names in _REACH.values() for name in names)}
    assert {check.name for check in asyncio.run(main()).checks} == shown


def test_as_root_of_the_compartment_a_check_can_fail_too(layers):
    layers.agent("install_filter = lambda program: None")
    try:
        sb = Sandbox("process", allow_root=True).__enter__()
    except UnsupportedError as error:
        pytest.skip(str(error))
    with sb:
        assert failed(sb.verify()) == {"system calls", "system calls, as root"}


def test_the_proxy_and_the_secrets_are_checked_where_there_are_any(layers):
    """The allowed name is never asked for, and the proxy is led only to the check's own listener."""
    value = token()
    policy = {"network": Network(["api.invalid"]), "secrets": [Secret("KEY", value, ["api.invalid"])]}
    with Sandbox("process", **policy) as sb:
        report, description = sb.verify(), sb.describe()
    assert failed(report) == set()
    assert {"proxy", "secrets"} <= {check.name for check in report.checks}
    assert {"allowed_hosts", "secrets"} <= description.not_covered.keys()

    layers.patch.setattr(Gate, "objection", lambda self, route: None)
    layers.patch.setattr(Secret, "placeholder", property(lambda secret: secret.value.reveal()))
    with Sandbox("process", **policy) as sb:
        leaky = sb.verify()
    assert failed(leaky) == {"proxy", "secrets"}
    assert not any(value in f"{shown}{shown.to_dict()}" for shown in (report, description, leaky))


def test_a_probe_that_does_not_run_passes_nothing(layers):
    layers.guest_code("guest.script", "main = lambda: 3")
    with Sandbox("process") as sb:
        report = sb.verify()
    assert [check.name for check in report.checks if check.passed] == ["read-back"]


def test_what_a_backend_refuses_is_skipped_by_name(layers):
    class NoMasks:
        name = "no masks"

        def launch(self, plan, cleanup):
            if any(mount.exclude for mount in plan.policy.mounts):
                raise UnsupportedError("mounts.exclude: not here")
            return Process().launch(plan, cleanup)

    with Sandbox(NoMasks()) as sb:
        report = sb.verify()
    assert report.ok
    assert report.skipped == {"excluded file": "mounts.exclude: not here"}
    assert "read-only mount" in {check.name for check in report.checks}


def test_the_canaries_lie_outside_what_was_granted(layers):
    granted = layers.directory()
    layers.patch.setattr(tempfile, "tempdir", granted)
    with Sandbox("process", mounts=[Mount(granted, mode="rw")]) as sb:
        assert failed(sb.verify()) == set()


def test_an_image_needs_no_python(layers, tmp_path):
    layers.patch.setenv("ISOLATE_CACHE", str(tmp_path / "cache"))
    layers.patch.setattr(verify, "LIMITS", ["processes", "disk", "output"])
    with Sandbox("process", image=images.archive("busybox")) as sb:
        assert not sb.run("1").ok
        assert failed(sb.verify()) == set()
