"""A real kubelet and containerd in the kernel lab, joined to the control plane, which runs outside it."""

import contextlib
import json
import shutil
import subprocess
import sys
import time

from tests.host import CHECKOUT
from tests.kubernetes import images
from tests.kubernetes.cluster import free_port
from tests.mac.tools import apparmor
from tools.lab import debian
from tools.lab.plan import HOST_ADDRESS
from tools.runner import cached

# The API server dials a node by its name, and the kubelet's port is published on loopback.
NAME = "localhost"
KVM = "devices.kubevirt.io/kvm"
# `hostUsers: false` takes Linux 6.3, containerd 2.0 and runc 1.2. Debian 14 is the first with the last two.
_KERNEL, _RELEASE = "linux-image-6.12-amd64", "forky"
_MODULES = ("veth", "nf_tables", "nft_chain_nat", "nft_nat", "nft_masq", "nft_redir")

_CONTAINERD = """
version = 3
[plugins."io.containerd.cri.v1.images".pinned_images]
sandbox = "{pause}"
[plugins."io.containerd.cri.v1.runtime".cni]
bin_dirs = ["/usr/lib/cni"]
conf_dir = "{folder}/cni"
[plugins."io.containerd.cri.v1.runtime".containerd.runtimes]
runc = {{ runtime_type = "io.containerd.runc.v2" }}
kvm = {{ runtime_type = "io.containerd.runc.v2", base_runtime_spec = "/run/kvm.json" }}
[timeouts]
"io.containerd.timeout.shim.load" = "2m"
"io.containerd.timeout.shim.cleanup" = "2m"
"io.containerd.timeout.task.state" = "2m"
"""
_NFT = """
table ip api {{
    chain in {{ type nat hook prerouting priority -100; ip daddr 10.96.0.1 tcp dport 443 dnat to {api}; }}
    chain out {{ type nat hook postrouting priority 100; oifname eth0 masquerade; }}
}}
"""
_CNI = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "ptp",
            "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]},
        }
    ],
}


def _unpack_runtime(folder):
    images.bootstrap(_RELEASE, folder, "--variant=extract", "--include=containerd,runc")


def _configure(cluster, folder, port):
    api = f"{HOST_ADDRESS}:{cluster.port}"
    ca = shutil.copy(cluster.ca, folder)
    kubeconfig = json.loads(cluster.kubeconfig.read_text())
    kubeconfig["clusters"][0]["cluster"] = {"server": f"https://{api}", "certificate-authority": str(ca)}
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "port": port,
        "authentication": {"x509": {"clientCAFile": str(ca)}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "resolvConf": "",
        "makeIPTablesUtilChains": False,
        "runtimeRequestTimeout": "10m",
        "cpuCFSQuota": False,
    }
    (folder / "cni").mkdir(exist_ok=True)
    for name, content in (("kubeconfig", kubeconfig), ("kubelet.json", kubelet), ("cni/pods.conflist", _CNI)):
        (folder / name).write_text(json.dumps(content))
    (folder / "containerd.toml").write_text(_CONTAINERD.format(pause=images.PAUSE, folder=folder))
    (folder / "api.nft").write_text(_NFT.format(api=api))


def _add_volumes(cluster):
    here = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [NAME]}]}
    for number in range(16):
        spec = {
            "capacity": {"storage": "1Ti"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": f"/var/lib/volumes/{number}"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
        }
        volume = {"metadata": {"name": f"volume-{number}"}, "spec": spec}
        cluster.api.post("/api/v1/persistentvolumes", json=volume).raise_for_status()


def _add_kvm(cluster):
    handler = {"metadata": {"name": "kvm"}, "handler": "kvm"}
    cluster.api.post("/apis/node.k8s.io/v1/runtimeclasses", json=handler).raise_for_status()
    cluster.api.patch(
        f"/api/v1/nodes/{NAME}/status",
        json={"status": {"capacity": {KVM: "8"}}},
        headers={"Content-Type": "application/merge-patch+json"},
    ).raise_for_status()


@contextlib.contextmanager
def joined(cluster, folder):
    """The node imports the archives in `folder`/images, and logs to `folder`/log."""
    debian.install({"nftables": "nft"})
    port = free_port()
    _configure(cluster, folder, port)
    _add_volumes(cluster)
    with cached("containerd", _RELEASE, _unpack_runtime) as runtime, open(folder / "log", "wb") as log:
        shares = [folder, runtime, apparmor(), cluster.programs]
        lab = [
            sys.executable,
            CHECKOUT / "tools/lab/run",
            f"--kernel={_KERNEL}",
            "--kernel-arg=mitigations=off",
        ]
        lab += [
            "--memory=6144",
            "--disk=16384",
            "--timeout=7200",
            f"--publish={port}",
            f"--reach={cluster.port}",
        ]
        lab += [*(f"--module={name}" for name in _MODULES), *(f"--share={path}" for path in shares)]
        script = [CHECKOUT / "tests/kubernetes/node.sh", *shares[:3], cluster.programs / "kubelet"]
        with subprocess.Popen([*lab, "--", *script], stdout=log, stderr=log) as machine:
            try:
                while not cluster.api.get(f"/api/v1/nodes/{NAME}").is_success:
                    assert machine.poll() is None, (folder / "log").read_text()[-4000:]
                    time.sleep(1)
                cluster.start_controllers()
                _add_kvm(cluster)
                yield
            finally:
                machine.kill()
