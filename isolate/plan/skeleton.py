"""What every sandbox has of its own: accounts, a made-up /etc, and its writable directories."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from ..shared.constants import HOME as HOME
from .layout import AnyMount, Entry, Layout, Scratch

HOSTNAME = "sandbox"
SANDBOX_ID = 1000
# Ours inside the sandbox. No mount may go there.
PRIVATE = "/.isolate"

_ETC = {
    "passwd": (
        "root:x:0:0:root:/root:/bin/bash\n"
        f"sandbox:x:{SANDBOX_ID}:{SANDBOX_ID}:sandbox:{HOME}:/bin/bash\n"
        "nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n"
    ),
    "group": f"root:x:0:\nusers:x:100:\nsandbox:x:{SANDBOX_ID}:\nnogroup:x:65534:\n",
    "hostname": f"{HOSTNAME}\n",
    "hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    # Without a name, git refuses to commit. A repository's own settings still come first.
    "gitconfig": f"[user]\n\tname = sandbox\n\temail = sandbox@{HOSTNAME}.invalid\n",
}
# What `adduser`, `chfn`, `su` and their like need. Root is let in, and nobody else.
_ROOTS_ETC = {
    "adduser.conf": "",
    "pam.d/other": (
        "auth sufficient pam_rootok.so\nauth required pam_deny.so\n"
        "account required pam_permit.so\nsession required pam_permit.so\n"
    ),
}
_SHARED_DIRECTORIES = ("/tmp", "/var/tmp", "/dev/shm")
_ROOTS_DIRECTORIES = ("/etc", "/home", "/opt", "/run", "/var")


def hostname_in(layout: Layout) -> str:
    """The kernel's name for the sandbox is the one in its /etc."""
    return layout.text_of("/etc/hostname").strip() or HOSTNAME


@functools.cache
def skeleton(allow_root: bool) -> tuple[Entry | AnyMount, ...]:
    return tuple(_parts(allow_root))


def _parts(allow_root: bool) -> Iterator[Entry | AnyMount]:
    yield Entry("/proc", mode=0o555)
    for name, content in (_ETC | _ROOTS_ETC if allow_root else _ETC).items():
        yield Entry(f"/etc/{name}", "file", content, mode=0o644)
    yield Entry("/etc/mtab", "link", "/proc/self/mounts")
    yield Scratch(HOME)
    for path in _SHARED_DIRECTORIES:
        yield Scratch(path, mode=0o1777, owner="root")
    if allow_root:
        yield Entry("/etc/skel")
        yield Scratch("/root", owner="root")
        for path in _ROOTS_DIRECTORIES:
            yield Scratch(path, owner="root")
