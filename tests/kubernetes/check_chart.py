"""The chart under the real helm, API server and `isolate serve`."""

import base64
import json
import subprocess
import sys

import pytest

from isolate import Client, PolicyError
from tests.kubernetes import chart
from tests.service.serving import TOKEN, Server

pytestmark = pytest.mark.timeout(600)

AWKWARD = "a\"b'c\\d\n---\n[x]\ny: {{ .Values }} # <no value> $(HOME) \x7f\x85\u2028 é 🙂"
EVERYTHING = {
    "behindProxy": False,
    "tlsSecret": "tls",
    "token": {"secret": "own", "key": "a.b"},
    "tokens": {"1": {"secret": "2"}},
    "hosts": ["sandboxes.example.com"],
    "autoscaling": {"enabled": True},
    "disruptionBudget": {"maxUnavailable": "25%"},
    "persistence": {"storageClass": "fast"},
    "service": {"type": "LoadBalancer", "annotations": {"note": AWKWARD[:30]}},
    "networkPolicy": {"internet": True, "egress": [{"ports": [{"port": 5432}]}]},
    "env": [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "key"}}}],
    "volumes": [{"name": "data", "emptyDir": {}}],
    "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    "imagePullSecrets": [{"name": "registry"}],
    "podLabels": {"team": "007"},
    "podAnnotations": {"note": "yes"},
    "nodeSelector": {"pool": "true"},
    "tolerations": [{"operator": "Exists"}],
    "seccompProfile": {"type": "Localhost", "localhostProfile": "own.json"},
    "seLinuxOptions": {"type": "container_engine_t"},
}


def admit(cluster, level, preset):
    """The API server's answer to the preset's pod."""
    namespace = cluster.namespace(level)
    chart.install(cluster, namespace, preset=preset, persistence={"enabled": False})
    pod = chart.get(cluster, namespace, "statefulset")["spec"]["template"]
    pod["metadata"]["name"] = "pod"
    return cluster.api.post(f"/api/v1/namespaces/{namespace}/pods?dryRun=All", json=pod)


def test_landlock_is_admitted_as_restricted(cluster):
    assert admit(cluster, "restricted", "landlock").status_code == 201


@pytest.mark.parametrize("preset", chart.PRESETS[1:])
def test_a_deeper_preset_is_refused_as_baseline_only_for_what_it_declares(cluster, preset):
    message = admit(cluster, "baseline", preset).json()["message"]
    reasons = [part.partition(" (")[0] for part in message.partition('latest": ')[2].split("), ")]
    assert reasons == ["forbidden AppArmor profile", "procMount", "seccompProfile"]
    pod = admit(cluster, "privileged", preset).raise_for_status().json()["spec"]
    assert pod["hostUsers"] is False
    assert ("devices.kubevirt.io/kvm" in pod["containers"][0]["resources"]["limits"]) == (
        preset == "firecracker"
    )


@pytest.mark.parametrize("preset", chart.PRESETS)
def test_the_audit_finds_only_what_a_preset_declares(preset):
    command = [sys.executable, "-m", "isolate", "audit", "--json", "-"]
    done = subprocess.run(command, input=chart.template(preset=preset).stdout, capture_output=True, text=True)
    found = {finding["rule"] for finding in json.loads(done.stdout)["findings"]}
    assert found == {"engine-socket", *([] if preset == "landlock" else ["seccomp", "mac"])}


def test_the_servers_account_has_only_the_rights_that_replicas_use(cluster):
    namespace, other = cluster.namespace(), cluster.namespace()
    chart.install(cluster, namespace)
    account = cluster.kubeconfig_of(namespace, chart.NAME)

    def can(words):
        asked = cluster.run("kubectl", "auth", "can-i", *words.split(), kubeconfig=account, check=False)
        return {"yes": True, "no": False}[asked.stdout.strip()]

    assert all(map(can, ["get statefulsets/isolate", "watch pods", "create leases", "delete leases"]))
    others = ["get secrets", "create pods", "create pods --subresource=exec", "patch statefulsets/isolate"]
    assert not any(map(can, [*others, "get statefulsets/other", f"list leases --namespace={other}"]))


def test_every_option_gives_objects_that_the_api_server_takes(cluster):
    namespace = cluster.namespace()
    chart.install(cluster, namespace, **EVERYTHING)
    assert chart.get(cluster, namespace, "service")["metadata"]["annotations"]["note"] == AWKWARD[:30]
    assert chart.get(cluster, namespace, "hpa")["spec"]["maxReplicas"] == 10
    assert chart.get(cluster, namespace, "pdb")["spec"]["maxUnavailable"] == "25%"
    assert {"ports": [{"port": 5432, "protocol": "TCP"}]} in chart.get(cluster, namespace, "netpol")["spec"][
        "egress"
    ]
    assert not cluster.api.get(f"/api/v1/namespaces/{namespace}/secrets/{chart.NAME}").is_success


def test_the_secrets_outlast_an_upgrade_and_are_each_releases_own(cluster):
    def secrets(namespace, **values):
        notes = chart.install(cluster, namespace, **values).stdout
        made = base64.b64decode(chart.get(cluster, namespace, "secret")["data"]["token"]).decode()
        assert made not in notes
        return made, chart.get(cluster, namespace, "secret", "isolate-peers")["data"]["tls.key"]

    first, second = cluster.namespace(), cluster.namespace()
    before = secrets(first)
    assert secrets(first, preset="process") == before
    assert set(secrets(second)).isdisjoint(before)


def test_no_clients_means_none_and_not_all():
    (rule,) = chart.rendered(networkPolicy={"clients": []})["NetworkPolicy"]["spec"]["ingress"]
    assert rule["ports"] == [{"port": "peers"}]
    assert rule["from"]


def test_the_real_server_reads_the_file_and_text_stays_text(cluster, tmp_path):
    namespace = cluster.namespace()
    policy = {"env": {"TEXT": AWKWARD, "NUMBER": "007"}, "limits": {"memory": 400_000_000, "processes": 64}}
    chart.install(
        cluster,
        namespace,
        preset="process",
        policies={"data.v1": policy},
        tokens={"chat": {"secret": "chat", "policies": ["data.v1"], "sandboxes": 3}},
        hosts=["sandboxes.example.com"],
    )
    text = chart.get(cluster, namespace, "configmap")["data"]["server.json"]
    assert json.loads(text)["ceilings"] == {"memory": "7168MiB"}
    (tmp_path / "default").write_text(TOKEN)
    (tmp_path / "chat").write_text(chat := TOKEN[::-1])
    server = Server(tmp_path, env={"ISOLATE_BACKEND": "process"})
    server.config.write_text(text.replace("/run/isolate/tokens", str(tmp_path)))
    server.start()
    try:
        with Client(server.url, token=chat) as client:
            with client.sandbox(policy="data.v1") as sandbox:
                assert sandbox.exec(["printenv", "TEXT", "NUMBER"]).stdout == f"{AWKWARD}\n007\n"
                assert sandbox.policy.limits.memory == 400_000_000
            with pytest.raises(PolicyError, match="default"):
                client.sandbox("other")
    finally:
        server.stop()


def policy(**fields):
    return {"policies": {"p": fields}}


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"image": ""}, "image: name the image"),
        ({"behindProxy": False}, "Set either tlsSecret"),
        ({"tlsSecret": "tls"}, "Set either tlsSecret"),
        ({"behindProxy": "false"}, "/behindProxy"),
        ({"preset": "container"}, "/preset"),
        ({"replica": 3}, "'replica' not allowed"),
        ({"replicas": -1}, "/replicas"),
        ({"resources": {"limits": {"memory": "8GB"}}}, "/resources/limits/memory"),
        ({"resources": {"limits": {"memory": None}}}, "/resources/limits"),
        ({"persistence": {"size": "1Gi}, x: {"}}, "/persistence/size"),
        ({"autoscaling": {"minReplicas": 11}}, "minReplicas is above"),
        ({"autoscaling": {"enabled": True, "cpu": 0, "memory": 0}}, "set a percentage"),
        ({"seccompProfile": {"type": "Localhost"}}, "localhostProfile"),
        ({"podLabels": {"app.kubernetes.io/name": "x"}}, "the chart sets"),
        ({"networkPolicy": {"clients": [{}]}}, "/networkPolicy/clients"),
        ({"tokens": {"default": {"secret": "s"}}}, "that name is taken"),
        ({"tokens": {"../x": {"secret": "s"}}}, "../x"),
        ({"tokens": {"t": {"secret": "s", "policies": ["absent"]}}}, "there is no policy"),
        (policy(limits={"memory": "lots"}), "/limits/memory"),
        (policy(limit={}), "'limit' not allowed"),
        (policy(env={"PORT": 1}), "/env/PORT"),
        (policy(backend="firecracker"), "Set preset=firecracker"),
        (policy(backend="landlock", image="/images/a.tar"), "landlock has no `image`"),
        (policy(allow_root=True), "subordinate ids"),
        (policy(network={"allow": ["example.com"]}), "the NetworkPolicy closes"),
        (policy(image="python:3.13"), "the NetworkPolicy closes"),
        (policy(images=["/images/a.tar", "python:3.13"]), "the NetworkPolicy closes"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_values_fail_at_helm_template(values, words):
    done = chart.template(**values)
    assert done.returncode
    assert words in done.stderr


def test_images_on_a_volume_need_no_network():
    assert not chart.template(**policy(image="/images/a.tar", images=["/images/b.tar"])).returncode


def test_a_cluster_that_would_drop_the_pods_user_namespace_is_refused():
    assert "needs Kubernetes 1.33" in chart.template("--kube-version=1.32.0").stderr
    assert not chart.template("--kube-version=1.32.0", preset="landlock").returncode
