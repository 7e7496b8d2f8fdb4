# What each depth needs beyond the `restricted` Pod Security level. Under all of them the server is user 1000,
# has no capability, cannot gain one, and has a read-only root.

landlock:
  backends: [landlock]
  pod: {}
  container:
    seccompProfile: {type: RuntimeDefault}

process: &namespaces
  backends: [landlock, process, gvisor]
  pod:
    # The pod's ids are nobody's on the node. Kubernetes unmasks /proc only for such a pod.
    hostUsers: false
  container:
    # The kernel refuses to mount a new /proc where part of the old one is covered.
    procMount: Unmasked
    # The runtime's profile refuses new namespaces and pivot_root. Each sandbox gets isolate's own allow-list.
    seccompProfile: {type: Unconfined}
    # The runtime's profile refuses every mount.
    appArmorProfile: {type: Unconfined}

# gVisor runs inside the same namespaces.
gvisor: *namespaces

# So does Firecracker. Its /dev/kvm comes from a device plugin, since a hostPath device opens only when privileged.
firecracker:
  <<: *namespaces
  backends: [landlock, process, gvisor, firecracker]
