import os
import shutil
import subprocess

from isolate import Mount, Sandbox
from isolate.cli import main as cli

from .checks import (
    TOOLS,
    as_user,
    canary,
    engine,
    protects_canary,
    reaches_the_proxy,
    reads,
    refused,
    root_is_held_too,
)

OWN_LABEL = "/proc/self/attr/apparmor/current"


def isolate(*words):
    cli(words, standalone_mode=False)


def load(text):
    subprocess.run(["apparmor_parser", "--replace", "--skip-cache"], input=text, text=True, check=True)


def install():
    os.environ["PATH"] += f":{TOOLS}/sbin"
    shutil.copytree(TOOLS / "etc/apparmor.d/abi", "/etc/apparmor.d/abi", dirs_exist_ok=True)
    refused("process", "apparmor:", "isolate mac install apparmor", apparmor="isolate")
    isolate("mac", "install", "apparmor")
    load("profile lax flags=(complain) {}")


def on(backend="process"):
    protects_canary(backend, canary("/data"), "isolate (enforce)", apparmor="isolate")
    refused(backend, "does not enforce 'lax (complain)'", "aa-enforce", apparmor="lax")


def options():
    root_is_held_too("process", apparmor="isolate")
    reaches_the_proxy("process", apparmor="isolate")
    awkward = '/srv/a b,{c}*"é#@{x}'
    isolate("mac", "install", "apparmor", "--name", "wide", "--read", awkward, "--write", "/srv/job")
    source = canary().source
    mounts = [Mount(source, awkward, "rw"), Mount(source, awkward.replace("*", "x"))]
    with Sandbox(
        "process", mounts=[*mounts, Mount(source, "/data", "copy")], workdir="/srv/job", apparmor="wide"
    ) as sb:
        assert [reads(sb, f"{mount.target}/canary") for mount in mounts] == [True, False]
        assert reads(sb, "/data/canary")
        assert [sb.exec(["touch", f"{folder}/new"]).ok for folder in (".", awkward)] == [True, False]
        assert not (source / "new").exists()
        assert not sb.shell(f"echo changeprofile unconfined > {OWN_LABEL}").ok
    refused("process", "selinux:", "setenforce", selinux="isolate_t")
    refused("gvisor", "apparmor: the gvisor backend", apparmor="isolate")


def podman():
    """Docker gives up on its own containerd before that has started under emulation."""
    if os.geteuid() == 0:
        as_user("apparmor:podman")
        return
    with engine("podman") as backend:
        on(backend)
