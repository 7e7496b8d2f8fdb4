"""Real servers as the pods of a StatefulSet. This does the little that its controller and a kubelet would."""

import concurrent.futures
import contextlib
import re
import signal

import httpx
import trustme

from isolate import Client
from tests.kubernetes.cluster import free_port
from tests.service.serving import TOKEN, Server
from tests.waiting import eventually

NAME = "box"
RULES = [
    {"apiGroups": ["apps"], "resources": ["statefulsets"], "resourceNames": [NAME], "verbs": ["get"]},
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
    {
        "apiGroups": ["coordination.k8s.io"],
        "resources": ["leases"],
        "verbs": ["get", "list", "create", "update", "delete"],
    },
]
_LABELS = {"app": NAME}
_RBAC = "rbac.authorization.k8s.io"


def write_certificate(directory, authority=None):
    directory.mkdir()
    issued = (authority or trustme.CA()).issue_cert("replicas")
    issued.cert_chain_pems[0].write_to_path(directory / "tls.crt")
    issued.private_key_pem.write_to_path(directory / "tls.key")
    return directory


def _pod_spec(ports):
    named = [{"name": name, "containerPort": port} for name, port in ports.items()]
    return {"containers": [{"name": "server", "image": "none", "ports": named}]}


class StatefulSet:
    def __init__(self, cluster, directory, count, config):
        self.cluster, self.directory, self.namespace = cluster, directory, cluster.namespace()
        self._pods = f"/api/v1/namespaces/{self.namespace}/pods"
        self._sets = f"/apis/apps/v1/namespaces/{self.namespace}/statefulsets"
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{self.namespace}/leases"
        rbac = f"/apis/{_RBAC}/v1/namespaces/{self.namespace}"
        for account in (NAME, "default"):
            self._create(f"/api/v1/namespaces/{self.namespace}/serviceaccounts", account)
        self._create(f"{rbac}/roles", NAME, rules=RULES)
        role = {"apiGroup": _RBAC, "kind": "Role", "name": NAME}
        subject = {"kind": "ServiceAccount", "name": NAME, "namespace": self.namespace}
        self._create(f"{rbac}/rolebindings", NAME, roleRef=role, subjects=[subject])
        template = {"metadata": {"labels": _LABELS}, "spec": _pod_spec({})}
        spec = {"replicas": count, "selector": {"matchLabels": _LABELS}, "template": template}
        self._create(self._sets, NAME, spec=spec)

        self.authority = trustme.CA()
        self.certificates = write_certificate(directory / "certificates", self.authority)
        self.kubeconfig = cluster.kubeconfig_of(self.namespace, NAME)
        self.peer_ports = [free_port() for _ in range(count)]
        self.servers = []
        for ordinal in range(count):
            (folder := directory / f"{NAME}-{ordinal}").mkdir()
            env = {"POD_NAME": folder.name, "POD_NAMESPACE": self.namespace, "KUBECONFIG": self.kubeconfig}
            self.servers.append(Server(folder, config, env, ["--replicas", self.certificates]))
            self.servers[-1].port = free_port()

    def _create(self, path, name, **fields):
        made = self.cluster.api.post(path, json={"metadata": {"name": name, "labels": _LABELS}, **fields})
        assert made.is_success, made.text

    def _patch(self, path, **fields):
        merge = {"content-type": "application/merge-patch+json"}
        self.cluster.api.patch(path, json=fields, headers=merge).raise_for_status()

    def _set_ready(self, ordinal, status):
        conditions = [{"type": "Ready", "status": status}]
        self._patch(f"{self._pods}/{NAME}-{ordinal}/status", status={"conditions": conditions})

    def add_pod(self, ordinal):
        ports = {"http": self.servers[ordinal].port, "peers": self.peer_ports[ordinal]}
        self._create(self._pods, f"{NAME}-{ordinal}", spec=_pod_spec(ports))
        address = {"podIP": "127.0.0.1", "podIPs": [{"ip": "127.0.0.1"}]}
        self._patch(f"{self._pods}/{NAME}-{ordinal}/status", status=address)
        self.start(ordinal)

    def start(self, ordinal):
        self.servers[ordinal].start()
        self._set_ready(ordinal, "True")

    def stop(self, ordinal, number=signal.SIGTERM):
        """The container alone. Its exit code."""
        self._set_ready(ordinal, "False")
        return self.servers[ordinal].stop(number)

    def delete_pod(self, ordinal):
        self.cluster.api.delete(f"{self._pods}/{NAME}-{ordinal}").raise_for_status()

    def drain(self, ordinal):
        assert self.stop(ordinal) == 0, self.servers[ordinal].log()
        self.delete_pod(ordinal)

    def scale(self, count):
        self._patch(f"{self._sets}/{NAME}", spec={"replicas": count})

    def client(self, ordinal, token=TOKEN):
        return Client(self.servers[ordinal].url, token=token)

    def leases(self):
        return self.cluster.api.get(self._leases).json()["items"]

    def holder_of(self, sandbox):
        """By the logs, which owe nothing to routing."""
        made = f'created owner="[^"]*" sandbox="{sandbox if isinstance(sandbox, str) else sandbox.id}"'
        (holder,) = (at for at, server in enumerate(self.servers) if re.search(made, server.log()))
        return holder

    def _api_calls(self):
        """By the API server's own count of requests from service accounts. Only the replicas have one."""
        counter = r'^apiserver_flowcontrol_dispatched_requests_total{flow_schema="service-accounts".* (\S+)$'
        return int(float(re.search(counter, self.cluster.api.get("/metrics").text, re.MULTILINE)[1]))

    def api_calls_of(self, work):
        """The lesser of two counts, since a replica renews its watch of the pods every few minutes."""
        counts = []
        for _ in range(2):
            before = self._api_calls()
            work()
            counts.append(self._api_calls() - before)
        return min(counts)

    def await_each_other(self):
        """Until each has seen the others' pods come up."""

        def is_whole(server):
            listed = httpx.get(f"{server.url}/v1/sandboxes", headers={"x-api-key": TOKEN}, timeout=60)
            return listed.is_success and "warnings" not in listed.json()

        assert eventually(lambda: all(is_whole(each) for each in self.servers if each.process.poll() is None))


@contextlib.contextmanager
def stateful_set(cluster, directory, config="", count=3):
    pods = StatefulSet(cluster, directory, count, config)
    try:
        with concurrent.futures.ThreadPoolExecutor() as threads:
            list(threads.map(pods.add_pod, range(count)))
        pods.await_each_other()
        yield pods
    finally:
        for server in pods.servers:
            if server.process:
                server.stop(signal.SIGKILL)
