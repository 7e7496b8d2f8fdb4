#!/bin/bash
# Make the lab a node. Arguments: the directory that node.py wrote, containerd's tree, AppArmor's, the kubelet.
set -euo pipefail
[[ ${ISOLATE_LAB-} == 1 ]] || { echo "A kubelet changes the kernel's settings. Run this in the lab." >&2; exit 1; }
given=$1 runtime=$2 apparmor=$3 kubelet=$4

mount --make-rshared /
# This runc needs a later C library than the host's, which serves the host's programs as well.
libraries=usr/lib/x86_64-linux-gnu
for name in ld-linux-x86-64.so.2 libc.so.6 libm.so.6 libresolv.so.2; do
    /lab/busybox mount --bind "$runtime/$libraries/$name" "/$libraries/$name"
done
# As on a real Debian or Ubuntu node, containerd finds AppArmor's parser and confines pods with it.
mount -t overlay -o "lowerdir=$apparmor/sbin:/usr/sbin" overlay /usr/sbin
cp -a "$apparmor/etc/." /etc
echo "policy-features=$apparmor/usr/share/apparmor-features/features" > /etc/apparmor/parser.conf
export PATH=$runtime/usr/bin:$PATH
touch /etc/resolv.conf
# It leads nowhere, but the kubelet finds its own address by it.
/lab/busybox ip route add default dev eth0
mkdir -p /var/lib/volumes/{0..15}

# In place of kube-proxy, for the one service that pods call.
echo 1 > /proc/sys/net/ipv4/ip_forward
nft --file "$given/api.nft"

# In place of a device plugin, the runtime class `kvm` adds the device.
ctr oci spec | python3 -I -c '
import json, sys
spec, kvm = json.load(sys.stdin), {"type": "c", "major": 10, "minor": 232}
spec["linux"]["devices"] = [{**kvm, "path": "/dev/kvm", "fileMode": 0o666}]
spec["linux"]["resources"]["devices"].append({**kvm, "allow": True, "access": "rw"})
del spec["process"]["rlimits"]
json.dump(spec, sys.stdout)
' > /run/kvm.json

containerd --config "$given/containerd.toml" &
until [[ -S /run/containerd/containerd.sock ]]; do sleep 1; done
for archive in "$given"/images/*.tar; do
    ctr --namespace k8s.io images import --local "$archive"
done
exec "$kubelet" --config "$given/kubelet.json" --kubeconfig "$given/kubeconfig" --hostname-override localhost
