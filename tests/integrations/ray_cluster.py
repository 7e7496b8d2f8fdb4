"""A real two-node Ray cluster on this machine, in network and PID namespaces of its own.

Ray probes outside addresses to learn its own, so it gets a network with nothing in it but loopback.

    python -m tests.integrations.ray_cluster grade 10000
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tests.host import CHECKOUT, cgroups_named

INSIDE = "ISOLATE_TEST_IN_RAY_NAMESPACE"


def run_confined(*arguments):
    """Run a scenario of this module. The PID namespace takes every Ray process with it."""
    user = ["--map-root-user"] if os.geteuid() else []
    confine = ["unshare", *user, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    script = 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && "$@"'
    with tempfile.TemporaryDirectory() as directory:
        settings = {
            INSIDE: "1",
            "HOME": directory,  # for the cluster's token
            "RAY_TMPDIR": directory,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which makes it name its nodes by loopback
        }
        argv = [*confine, "sh", "-c", script, "sh", sys.executable, "-m", __spec__.name, *arguments]
        return subprocess.run(argv, cwd=CHECKOUT, env={**os.environ, **settings}, check=False).returncode


@contextlib.contextmanager
def two_nodes():
    """Yield the cluster and its second node, which alone has runsc on its PATH."""
    import ray
    from ray.cluster_utils import Cluster

    size = {"num_cpus": 2, "memory": 2**31, "object_store_memory": 10**8}
    cluster = Cluster()
    programs = tempfile.mkdtemp(dir=os.environ["RAY_TMPDIR"])
    for name in ("bash", "sh"):
        os.symlink(shutil.which(name), f"{programs}/{name}")
    with mock.patch.dict(os.environ, PATH=programs):
        cluster.add_node(**size, include_dashboard=False)
    second = cluster.add_node(**size)
    try:
        yield cluster, second
    finally:
        ray.shutdown()
        cluster.shutdown()


def grade(count):
    with two_nodes() as (cluster, _):
        command = [sys.executable, "examples/grade.py", "--count", count, "--ray", cluster.address]
        subprocess.run(command, check=True)


def remove_cgroups(sandbox_id):
    """A node's death takes the fork server too, and a later start would sweep only after a minute."""
    for group in cgroups_named(sandbox_id):
        with contextlib.suppress(OSError):  # its processes are still ending
            group.rmdir()
    return not cgroups_named(sandbox_id)


def scenario():
    import pandas as pd
    import pytest
    import ray

    from isolate import (
        BackendUnavailableError,
        ExecutionError,
        Limits,
        PolicyError,
        SandboxClosedError,
        UnsupportedError,
    )
    from isolate.backends import Gvisor
    from isolate.integrations.ray import RayPool, placement
    from tests.waiting import eventually

    def where(sb, number):
        return sb.run(
            "6 // n", variables={"n": number}
        ).check().value, ray.get_runtime_context().get_node_id()

    with two_nodes() as (cluster, second), tempfile.TemporaryDirectory() as marks:
        subprocess.run(
            [sys.executable, "examples/grade.py", "--count", "20", "--ray", cluster.address], check=True
        )
        ray.init(cluster.address)
        small = Limits(memory="256MiB")

        # Placement goes by memory, by CPUs, and by the backend.
        assert RayPool(limits=Limits(memory="2GiB")).size == 2
        assert RayPool(limits=Limits(memory="256MiB", cpus=0.5)).size == 8
        with pytest.raises(PolicyError, match="more than the node has"):
            RayPool(limits=Limits(memory="3GiB"))
        deep, shallow = RayPool(backend="gvisor", limits=small), RayPool(limits=small)
        first, failure, last = deep.map(where, [1, 0, 3], return_exceptions=True)
        assert (first, last) == ((6, second.node_id), (2, second.node_id))
        assert type(failure) is ExecutionError

        # A node that refused is asked again.
        with tempfile.TemporaryDirectory() as late:
            hopeful = RayPool(1, backend=Gvisor(runsc=f"{late}/runsc"), limits=small)
            with pytest.raises(BackendUnavailableError, match="not an executable file"):
                list(hopeful.map(where, [1]))
            os.symlink(shutil.which("runsc"), f"{late}/runsc")
            assert eventually(
                lambda: type(*hopeful.map(where, [1], return_exceptions=True)) is tuple, within=60
            )
            hopeful.close()

        doomed = second.node_id
        to_map, to_lease = (RayPool(backend="gvisor", limits=small) for _ in range(2))

        def stall_on_second(sb, number):
            if ray.get_runtime_context().get_node_id() == doomed:
                Path(marks, sb.id).touch()
                sb.run("import time; time.sleep(300)")
            eventually(lambda: os.listdir(marks))
            return where(sb, number)

        with deep, shallow, deep.sandbox() as sb:
            sb.files.write_text("a", "text")
            assert sb.shell("cat a").stdout == "text"
            sb.run("df['m'] = df.n * 2", variables={"df": pd.DataFrame({"n": [1, 2]}, ["a", "b"])}).check()
            assert sb.get("df").equals(pd.DataFrame({"n": [1, 2], "m": [2, 4]}, ["a", "b"]))
            with pytest.raises(FileNotFoundError):
                sb.files.read_text("b")
            with pytest.raises(UnsupportedError, match="map"):
                sb.spawn(["true"])
            for name in ("snapshot", "fork"):
                with pytest.raises(UnsupportedError, match=name):
                    getattr(sb, name)()

            results = shallow.map(stall_on_second, [1, 2, 3, 6])
            assert eventually(lambda: os.listdir(marks), within=60)
            cluster.remove_node(second, allow_graceful=False)
            assert list(results) == [(value, cluster.head_node.node_id) for value in (6, 3, 2, 1)]
            # Only the node's raylet was killed. Its workers exit when they notice.
            assert eventually(lambda: not sb.alive, within=60)
            with pytest.raises(SandboxClosedError):
                sb.run("1")
            with pytest.raises(BackendUnavailableError, match="runsc is not on PATH"):
                list(deep.map(where, [1]))

        # By now Ray knows that the node is dead. These two pools last looked while it lived.
        with mock.patch.object(placement, "_SECONDS_BETWEEN_LOOKS", 600), to_map, to_lease:
            with pytest.raises(BackendUnavailableError, match="runsc is not on PATH"):
                list(to_map.map(where, [1]))
            with pytest.raises(BackendUnavailableError, match="runsc is not on PATH"), to_lease.sandbox():
                pass

        # The kernel removes only an empty group, so this shows too that the dead node's sandboxes ended.
        assert eventually(lambda: all(map(remove_cgroups, [sb.id, *os.listdir(marks)])), within=60)


if __name__ == "__main__":
    if INSIDE not in os.environ:
        sys.exit(run_confined(*sys.argv[1:]))
    {"grade": grade, "scenario": scenario}[sys.argv[1]](*sys.argv[2:])
