"""A real etcd and kube-apiserver on loopback. Pods run only on a node in the lab: see node.py."""

import contextlib
import json
import os
import secrets
import socket
import ssl
import subprocess
from pathlib import Path

import httpx
import trustme

from tests.waiting import eventually
from tools.lab.plan import HOST_ADDRESS
from tools.runner import conda

PACKAGES = ("kubernetes-server=1.34", "kubernetes-client=1.34", "kubernetes-helm", "etcd")


def programs():
    """The directory of helm, kubectl, kube-apiserver, kubelet and etcd."""
    return (
        Path(os.environ.get("ISOLATE_TEST_KUBERNETES") or conda.environment("kubernetes", *PACKAGES)) / "bin"
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Cluster:
    def __init__(self, directory):
        self.directory, self.programs = directory, programs()
        self.port, self._etcd_url = free_port(), f"http://127.0.0.1:{free_port()}"
        self.url = f"https://127.0.0.1:{self.port}"
        self._processes = {}

        authority = trustme.CA()
        self.ca = directory / "ca.pem"
        authority.cert_pem.write_to_path(self.ca)
        # The last two are where a node in the lab, and its pods, find the API.
        certificate = authority.issue_cert("127.0.0.1", HOST_ADDRESS, "10.96.0.1", common_name="api")
        certificate.private_key_and_cert_chain_pem.write_to_path(directory / "tls.pem")
        trustme.CA().private_key_pem.write_to_path(directory / "accounts.pem")
        token = secrets.token_hex()
        (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self.kubeconfig = self._write_kubeconfig("admin", token, "default")
        self.api = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=self.ca),
            trust_env=False,
            timeout=60,
        )

    def _write_kubeconfig(self, name, token, namespace):
        path = self.directory / f"{namespace}.{name}.kubeconfig"
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {"name": "test", "cluster": {"server": self.url, "certificate-authority": str(self.ca)}}
            ],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [
                {"name": "test", "context": {"cluster": "test", "user": name, "namespace": namespace}}
            ],
            "current-context": "test",
        }
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def _start(self, name, *flags):
        with (self.directory / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen(
                [self.programs / name, *flags], stdin=subprocess.DEVNULL, stdout=log, stderr=log, env={}
            )

    def _stop(self, name):
        if process := self._processes.pop(name, None):
            process.kill()
            process.wait()

    def start_etcd(self):
        peer = f"http://127.0.0.1:{free_port()}"
        self._start(
            "etcd",
            f"--data-dir={self.directory}/etcd",
            f"--listen-client-urls={self._etcd_url}",
            f"--advertise-client-urls={self._etcd_url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )

    def start_api(self):
        """On the same port, and with the same objects, if it has run before."""
        self._start(
            "kube-apiserver",
            f"--etcd-servers={self._etcd_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",  # which would refuse loopback
            f"--secure-port={self.port}",
            f"--tls-cert-file={self.directory}/tls.pem",
            f"--tls-private-key-file={self.directory}/tls.pem",
            f"--token-auth-file={self.directory}/tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={self.directory}/accounts.pem",
            f"--service-account-signing-key-file={self.directory}/accounts.pem",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--kubelet-preferred-address-types=Hostname",
            f"--kubelet-client-certificate={self.directory}/tls.pem",
            f"--kubelet-client-key={self.directory}/tls.pem",
        )
        assert eventually(self._is_ready, within=180), self._log()

    def start_controllers(self):
        """What it takes to turn a StatefulSet into pods on a node."""
        common = (f"--kubeconfig={self.kubeconfig}", "--secure-port=0", "--leader-elect=false")
        controllers = "statefulset,garbagecollector,nodelifecycle,root-ca-cert-publisher,serviceaccount"
        self._start("kube-scheduler", *common)
        self._start(
            "kube-controller-manager",
            *common,
            f"--controllers={controllers},persistentvolume-binder,pvc-protection",
            f"--root-ca-file={self.ca}",
            f"--flex-volume-plugin-dir={self.directory}/plugins",
            "--node-monitor-grace-period=30m",
            "--node-startup-grace-period=30m",
        )

    def _log(self):
        return (self.directory / "kube-apiserver.log").read_text()[-4000:]

    def _is_ready(self):
        assert self._processes["kube-apiserver"].poll() is None, self._log()
        with contextlib.suppress(httpx.TransportError):
            return self.api.get("/readyz").is_success

    def pids(self):
        return [process.pid for process in self._processes.values()]

    def stop_api(self):
        self._stop("kube-apiserver")

    def close(self):
        self.api.close()
        for name in reversed(list(self._processes)):
            self._stop(name)

    def run(self, program, *arguments, input=None, kubeconfig=None, check=True):
        """Run kubectl or helm, as the administrator unless `kubeconfig` is another's."""
        done = subprocess.run(
            [self.programs / program, *arguments],
            input=input,
            env={"KUBECONFIG": str(kubeconfig or self.kubeconfig), "HOME": str(self.directory)},
            capture_output=True,
            text=True,
        )
        assert not (check and done.returncode), done.stderr
        return done

    def namespace(self, level="privileged"):
        """A new namespace, which enforces that Pod Security level."""
        metadata = {"generateName": "test-", "labels": {"pod-security.kubernetes.io/enforce": level}}
        made = self.api.post("/api/v1/namespaces", json={"metadata": metadata}).raise_for_status()
        return made.json()["metadata"]["name"]

    def kubeconfig_of(self, namespace, account):
        """A kubeconfig with the rights of a service account, and its namespace."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        made = self.api.post(path, json={"spec": {"expirationSeconds": 86400}}).raise_for_status()
        return self._write_kubeconfig(account, made.json()["status"]["token"], namespace)


@contextlib.contextmanager
def control_plane(directory):
    with contextlib.closing(Cluster(directory)) as cluster:
        cluster.start_etcd()
        cluster.start_api()
        yield cluster
