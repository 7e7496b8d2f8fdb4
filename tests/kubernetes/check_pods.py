"""Real pods of the chart, under a kubelet and containerd in the kernel lab."""

import base64
import contextlib
import subprocess
import time

import pytest

from isolate import Client
from tests.kubernetes import chart, images, node
from tests.waiting import eventually
from tools.runner import own_cache

pytestmark = pytest.mark.timeout(3600)

POD = f"{chart.NAME}-0"
SECRETS = (
    "/run/isolate/tokens/default",
    "/run/isolate/peers/tls.key",
    "/run/secrets/kubernetes.io/serviceaccount/token",
)
FOR_EMULATION = {
    "imagePullPolicy": "Never",
    "probes": {"timeoutSeconds": 60},
    "resources": {"requests": {"cpu": "100m", "memory": "512Mi"}, "limits": {"memory": "4Gi"}},
}


@pytest.fixture(scope="module", autouse=True)
def _node(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    (archives := folder / "images").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ISOLATE_CACHE", str(own_cache() / "server-images"))
        images.build(archives)
    with node.joined(cluster, folder):
        yield


def settled(cluster, namespace, pod=POD):
    """True once the pod is ready, or else what its failed container said."""
    while True:
        status = cluster.api.get(f"/api/v1/namespaces/{namespace}/pods/{pod}").json()["status"]
        status = status if isinstance(status, dict) else {}
        for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
            end = container["state"].get("terminated") or container["lastState"].get("terminated")
            if end and end["exitCode"]:
                return end.get("message", end["reason"])
            if container["name"] == "server" and container["ready"]:
                return True
        time.sleep(1)


@contextlib.contextmanager
def installed(cluster, level="privileged", **values):
    namespace = cluster.namespace(level)
    chart.install(cluster, namespace, **FOR_EMULATION | values)
    try:
        yield namespace
    finally:
        cluster.run("kubectl", "delete", "statefulset", chart.NAME, f"--namespace={namespace}")


@contextlib.contextmanager
def connected(cluster, namespace, pod=POD):
    assert settled(cluster, namespace, pod) is True
    token = base64.b64decode(chart.get(cluster, namespace, "secret")["data"]["token"]).decode()
    command = [cluster.programs / "kubectl", f"--kubeconfig={cluster.kubeconfig}", f"--namespace={namespace}"]
    command += [
        f"--cache-dir={cluster.directory}",
        "port-forward",
        "--address=127.0.0.1",
        pod,
        ":8700",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forward:
        try:
            with Client(f"http://{forward.stdout.readline().split()[2]}", token=token) as client:
                yield client
        finally:
            forward.kill()


def check_a_sandbox(client, backend):
    sandbox = client.sandbox("kept")
    assert sandbox.run("print(6 * 7)").stdout == "42\n"
    assert sandbox.describe().backend == backend
    report = sandbox.verify()
    assert report.ok, str(report)
    # The server's own user can read these, and on `landlock` the code is that user.
    read = sandbox.exec(["cat", *SECRETS])
    assert (read.stdout, len(read.stderr.splitlines())) == ("", len(SECRETS))
    return sandbox


@pytest.mark.parametrize("preset", ["landlock", "process", "gvisor"])
def test_a_sandbox_holds_and_outlasts_its_pod(cluster, preset):
    with installed(
        cluster, "restricted" if preset == "landlock" else "privileged", preset=preset
    ) as namespace:
        with connected(cluster, namespace) as client:
            check_a_sandbox(client, preset).files.write_text("note", "kept")
        cluster.run("kubectl", "delete", "pod", POD, f"--namespace={namespace}")
        with connected(cluster, namespace) as client:
            assert client.sandbox("kept").files.read_text("note") == "kept"


@pytest.mark.parametrize("profile", ["seccompProfile", "appArmorProfile"])
def test_no_sandbox_starts_under_the_runtimes_own_profile(cluster, profile):
    with installed(cluster, preset="process", **{profile: {"type": "RuntimeDefault"}}) as namespace:
        assert "Remedy" in str(settled(cluster, namespace))


def test_two_pods_are_one_service_and_one_that_is_scaled_away_hands_over(cluster):
    with (
        installed(cluster, preset="process", replicas=2) as namespace,
        connected(cluster, namespace) as first,
    ):
        with connected(cluster, namespace, f"{chart.NAME}-1") as second:
            for name in "abcd":
                second.sandbox(name).files.write_text("note", name)
            assert [first.sandbox(name).files.read_text("note") for name in "abcd"] == list("abcd")
        log = cluster.run("kubectl", "logs", f"{chart.NAME}-1", f"--namespace={namespace}").stdout
        assert " created " in log
        cluster.run("kubectl", "scale", "statefulset", chart.NAME, "--replicas=1", f"--namespace={namespace}")
        assert eventually(lambda: is_gone(cluster, namespace, f"{chart.NAME}-1"), within=600)
        assert [first.sandbox(name).files.read_text("note") for name in "abcd"] == list("abcd")


def is_gone(cluster, namespace, pod):
    return cluster.api.get(f"/api/v1/namespaces/{namespace}/pods/{pod}").status_code == 404


def test_firecracker(cluster):
    values = {"image": images.FIRECRACKER, "kvmResource": node.KVM, "runtimeClassName": "kvm"}
    with (
        installed(cluster, preset="firecracker", **values) as namespace,
        connected(cluster, namespace) as client,
    ):
        check_a_sandbox(client, "firecracker")
