"""Starts a process as PID 1 of new namespaces, in a root that holds only what it was given.

The caller is never forked: it has threads and secrets. A small server is forked instead.

    caller ──(control socket)── server ──(clone)── child
       └──────────────────(setup socket)─────────────┘

The server is handed descriptors only, since whatever passed through its heap could be read by later
sandboxes. Each child reads its own orders from the setup socket. The server is also the lifeline: when
the caller dies, it kills every child and removes their cgroups.

The server keeps up to two children ready, as `children` describes.

Where AppArmor restricts user namespaces, the server is `trusted`, a copy that root has installed.

`server`, `children`, `priming`, `trusted`, `child`, `runsc_waits` and `records` run in the server. The others
run in the caller.
"""

# What a bundle needs to run `child`, which also builds the root inside a container or a VM.
CHILD_MODULES = (
    "linux.mounts",
    "linux.namespaces",
    "backends.support.launcher.records",
    "backends.support.launcher.child",
    "backends.support.launcher.runsc_waits",
)
