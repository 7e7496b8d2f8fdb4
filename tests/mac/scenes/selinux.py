import os
import subprocess
from pathlib import Path

from .checks import (
    TOOLS,
    as_user,
    canary,
    engine,
    protects_canary,
    reaches_the_proxy,
    refused,
    root_is_held_too,
)

LOGIN = "unconfined_u:unconfined_r:unconfined_t:s0"
SANDBOX = "unconfined_u:unconfined_r:isolate_t:s0"


def relabel(kind, *paths):
    for path in paths:
        os.setxattr(path, "security.selinux", f"system_u:object_r:{kind}:s0".encode(), follow_symlinks=False)


def install():
    """The lab has no `init` that would load the policy and label the files, so this does."""
    subprocess.run(["mount", "-t", "selinuxfs", "none", "/sys/fs/selinux"], check=True)
    Path("/sys/fs/selinux/load").write_bytes((TOOLS / "policy").read_bytes())
    Path("/proc/self/attr/current").write_text(LOGIN)
    relabel("etc_t", "/etc", *Path("/etc").rglob("*"))
    relabel("user_home_t", "/var/tmp", "/tmp", "/home/lab")
    for name in "null", "zero", "random", "urandom":
        relabel(f"{name}_device_t", f"/dev/{name}")
    relabel("null_device_t", "/dev/full")
    relabel("devtty_t", "/dev/tty")
    refused("process", "permissive", "setenforce 1", selinux="isolate_t")
    Path("/sys/fs/selinux/enforce").write_text("1")


def on(backend="process"):
    allowed = canary("/data")
    relabel("isolate_file_t", allowed.source, allowed.source / "canary")
    protects_canary(backend, allowed, SANDBOX, selinux="isolate_t")


def options():
    root_is_held_too("process", selinux=SANDBOX)
    reaches_the_proxy("process", selinux="isolate_t")
    refused("process", "isolate mac install selinux", selinux="absent_t")
    refused("process", "does not enforce", selinux="lax_t")
    refused("process", "does not enforce", selinux="unconfined_t")
    refused("process", "apparmor:", "lsm=", apparmor="isolate")


def podman():
    if os.geteuid() == 0:
        as_user("selinux:podman")
        return
    with engine("podman") as backend:
        on(backend)
