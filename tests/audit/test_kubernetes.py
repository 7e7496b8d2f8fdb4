import json

import pytest
import yaml

SAFE = """\
apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: app
      image: app
      args: ["$(HOME)", "${x:?}", "{{ .Labels }}"]
      resources: {limits: {memory: 1Gi, cpu: 500m}}
"""
NEXT = SAFE.count("\n") + 1


def pod(**settings):
    whole = yaml.safe_load(SAFE)
    whole["spec"] |= settings
    return whole


def rules(audit, *objects):
    report = audit.report("-", input=yaml.safe_dump_all(objects))
    return sorted(finding["rule"] for finding in report["findings"])


def test_a_careful_pod_has_no_findings(audit):
    report = audit.report(audit.write("pod.yaml", SAFE))
    assert (report["version"], report["kind"], report["ok"]) == (1, "kubernetes", True)


def test_the_defaults_leave_much_open(audit):
    bare = {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"name": "app"}]}}
    assert rules(audit, bare) == ["engine-socket", "limit", "limit", "root", "seccomp"]


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        *((f"  {key}: true", "host-namespace") for key in ("hostPID", "hostNetwork", "hostIPC", "hostUsers")),
        ("  hostPID: Yes", "host-namespace"),
        ("  hostPID: false", None),
        ("  volumes: [{name: a, hostPath: {path: /run/containerd/containerd.sock}}]", "engine-socket"),
        ("  volumes: [{name: a, hostPath: {path: /srv/../etc/}}]", "host-path"),
        ("  volumes: [{name: a, hostPath: {path: /var/lib/kubelet}}]", "host-path"),
        ("  volumes: [{name: a, hostPath: {path: /srv/data}}, {name: b, emptyDir: {}}]", None),
        ("  volumes: [{name: a, projected: {sources: [{serviceAccountToken: {path: t}}]}}]", "engine-socket"),
        ("  volumes: [{name: a, projected: {sources: [{serviceAccountToken: {audience: vault}}]}}]", None),
        ("  ephemeralContainers: [{name: b, securityContext: {privileged: true}}]", "privileged"),
        *(
            (f"      securityContext: {{{setting}}}", rule)
            for setting, rule in [
                ("runAsUser: 0", "root"),
                ("runAsUser: 0x0", "root"),
                ("runAsUser: 1000, runAsNonRoot: false", None),
                ("runAsNonRoot: false", "root"),
                ("privileged: true", "privileged"),
                ("windowsOptions: {hostProcess: true}", "privileged"),
                ("capabilities: {add: [SYS_ADMIN], drop: [ALL]}", "capability"),
                ("capabilities: {add: [CHOWN], drop: [ALL]}", None),
                ("procMount: Unmasked", "host-path"),
                ("seccompProfile: {type: Unconfined}", "seccomp"),
                ("seccompProfile: {type: Localhost, localhostProfile: a.json}", "undetermined"),
                ("appArmorProfile: {type: Unconfined}", "mac"),
                ("seLinuxOptions: {type: spc_t}", "mac"),
                ("runasuser: 0", "undetermined"),
            ]
        ),
    ],
)
def test_each_setting_is_reported_at_its_line(audit, line, rule):
    assert audit.found(audit.write("pod.yaml", f"{SAFE}{line}\n")) == [f"{rule} pod.yaml:{NEXT}"] * bool(rule)


def test_every_kind_with_a_pod_is_read(audit):
    template = {"spec": pod(hostPID=True)["spec"]}
    controllers = "Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "ReplicationController", "Job"
    bodies = {
        **{kind: {"spec": {"template": template}} for kind in controllers},
        "Pod": template,
        "PodTemplate": {"template": template},
        "CronJob": {"spec": {"jobTemplate": {"spec": {"template": template}}}},
        "RayCluster": {"spec": {"workerGroupSpecs": [{"template": template}]}},
    }
    head = {"apiVersion": "v1", "metadata": {"name": "a", "namespace": "team"}}
    objects = [{**head, "kind": kind, **body} for kind, body in bodies.items()]
    as_list = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    for text in yaml.safe_dump_all([None, *objects, {**head, "kind": "Service"}]), as_list:
        subjects = [finding["subject"] for finding in audit.report("-", input=text)["findings"]]
        assert subjects == [f"{kind} team/a" for kind in bodies]
    assert rules(audit, {"apiVersion": "v1", "kind": "PodList", "items": [template]}) == ["host-namespace"]


def test_containers_inherit_from_the_pod(audit):
    (app,) = pod()["spec"]["containers"]
    context = {"runAsUser": 0, "seccompProfile": {"type": "RuntimeDefault"}}
    own = {**app, "securityContext": {"runAsUser": 1000}}
    text = yaml.safe_dump(pod(securityContext=context, initContainers=[app], containers=[own]))
    assert [f["subject"] for f in audit.report("-", input=text)["findings"]] == [
        "init container app of Pod web"
    ]
    unmasked = {**app, "securityContext": {"procMount": "Unmasked"}}
    assert rules(audit, pod(hostUsers=False, containers=[unmasked])) == []
    annotated = pod()
    annotated["metadata"]["annotations"] = {
        "container.apparmor.security.beta.kubernetes.io/app": "unconfined"
    }
    assert rules(audit, annotated) == ["mac"]


def test_a_sub_path_is_what_is_mounted(audit):
    def mounting(path, part):
        app = {**pod()["spec"]["containers"][0], "volumeMounts": [{"name": "a", "subPath": part}]}
        return pod(containers=[app], volumes=[{"name": "a", "hostPath": {"path": path}}])

    assert rules(audit, mounting("/srv", "docker.sock")) == ["engine-socket"]
    assert rules(audit, mounting("/etc", "localtime")) == []
    volume = {"apiVersion": "v1", "kind": "PersistentVolume", "spec": {"hostPath": {"path": "/"}}}
    assert rules(audit, volume) == ["host-path"]


def test_other_objects_of_its_namespace_give_defaults(audit):
    bare = pod(automountServiceAccountToken=None, serviceAccountName="web", containers=[{"name": "app"}])
    limits = [{"type": "Container", "default": {"cpu": 1, "memory": "1Gi"}}]
    others = [
        {
            "apiVersion": "v1",
            "kind": "ServiceAccount",
            "metadata": {"name": "web"},
            "automountServiceAccountToken": False,
        },
        {"kind": "LimitRange", "metadata": {}, "spec": {"limits": limits}},
    ]
    assert rules(audit, bare, *others) == []
    for other in others:
        other["metadata"]["namespace"] = "elsewhere"
    assert rules(audit, bare, *others) == ["engine-socket", "limit", "limit"]
    assert rules(audit, pod(containers=[{"name": "app"}], resources={"limits": {"cpu": 0, "memory": 1}})) == [
        "limit"
    ]


def test_a_runtime_class_is_a_note_and_excuses_nothing(audit):
    report = audit.report("-", input=f"{SAFE}  runtimeClassName: gvisor\n  hostPID: true\n")
    assert not report["ok"]
    assert "runtime class gvisor" in report["notes"][0]["message"]


def test_several_files_or_a_directory(audit):
    names = audit.write("k8s/a.yaml", SAFE), audit.write("k8s/b.yml", f"{SAFE}  hostIPC: true\n")
    assert audit.found(*names) == audit.found("k8s") == [f"host-namespace k8s/b.yml:{NEXT}"]
    assert "on its own" in audit.error(names[0], audit.write("compose.yaml", "services: {}\n"))
    assert "--env does not apply" in audit.error(names[0], "--env", "A=b")


def test_a_compose_file_may_hold_a_manifest(audit):
    text = (
        "services:\n  a: {image: b}\nconfigs:\n  c:\n    content: |\n      apiVersion: v1\n      kind: Pod\n"
    )
    assert audit.report(audit.write("stack.yaml", text))["kind"] == "compose"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("  hostPID: {{ .Values.pid }}", "helm template"),
        ("  {{- if .Values.pid }}", "helm template"),
        ('  hostPID: "{{ .Values.pid }}"', "helm template"),
        ("  volumes: [{name: a, hostPath: {path: '${DIR}'}}]", "envsubst"),
        ("  hostPID: maybe", "Write true or false"),
        ("      securityContext: {runAsUser: root}", "as a number"),
        ("      securityContext: {seccompProfile: {type: unconfined}}", "Write one of"),
        ("  initContainers: [{resources: {limits: {memory: 1GB}}}]", "512Mi"),
        ("  initContainers: {name: a}", "Expected a list"),
        (
            "--- {apiVersion: apps/v1, kind: Deployment, spec: {containers: []}}",
            "spec.template.spec.containers",
        ),
        ("--- {apiVersion: v1}", "no `kind`"),
        ("--- {apiVersion: kustomize.config.k8s.io/v1beta1, kind: Kustomization}", "kubectl kustomize"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_line(audit, line, message):
    error = audit.error(audit.write("pod.yaml", f"{SAFE}{line}\n"))
    assert f"pod.yaml:{NEXT}: " in error
    assert message in error


def test_a_chart_has_to_be_rendered(audit):
    audit.write("chart/Chart.yaml", "apiVersion: v2\nname: a\n")
    assert "helm template" in audit.error("chart")
    assert "helm template" in audit.error(audit.write("chart/templates/a.yaml", '{{ include "a.pod" . }}\n'))
    assert "no manifest" in audit.error("--as", "kubernetes", audit.write("empty.yaml", "# nothing\n---\n"))
