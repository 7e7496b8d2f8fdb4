"""The command line of tools/lab/run."""

from __future__ import annotations

import argparse
import os
import platform
import signal
import sys
from pathlib import Path

from . import environment, firecracker, kernel, machine
from .plan import HOST_ADDRESS, LabError, Plan


def main() -> int:
    options = _parser().parse_args()
    try:
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            raise LabError("The lab runs the host's own programs on an x86-64 kernel.", "Use x86-64 Linux.")
        return machine.run(_plan(options))
    except LabError as error:
        print(f"lab: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)  # A normal exit would try to flush, and fail again.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tools/lab/run",
        usage="%(prog)s [options] -- COMMAND...",
        description="Run a command on Debian's kernel under QEMU, with no way to the network.",
    )
    add = parser.add_argument
    add("command", nargs="+", metavar="COMMAND")
    add("--user", action="store_true", help="run as an ordinary user, with a delegated cgroup")
    cgroups = parser.add_mutually_exclusive_group().add_argument
    cgroups("--no-cgroup", action="store_true", help="with --user: delegate no cgroup")
    cgroups("--systemd", action="store_true", help="boot systemd, and leave cgroups to it")
    add("--firecracker", action="store_true", help="make backend='firecracker' work")
    add("--python", metavar="PATH", help="the test environment's interpreter")
    add("--share", action="append", default=[], type=Path, metavar="DIR", help="show this too, read-only")
    add("--env", action="append", default=[], type=_setting, metavar="NAME=VALUE", help="set a variable")
    add("--memory", default=2048, type=_positive, metavar="MIB", help="default: %(default)s")
    add("--disk", default=8192, type=_positive, metavar="MIB", help="default: %(default)s")
    add("--cpus", default=1, type=_positive, metavar="N", help="default: %(default)s")
    add("--timeout", default=1800, type=_positive, metavar="SECONDS", help="default: %(default)s")
    add("--kernel", default=kernel.STOCK, metavar="PACKAGE", help="default: %(default)s")
    add("--kernel-arg", action="append", default=[], metavar="ARG", help="add to the kernel's command line")
    add("--module", action="append", default=[], metavar="NAME", help="load this kernel module too")
    ports = {"action": "append", "default": [], "type": _positive, "metavar": "PORT"}
    add("--publish", **ports, help="show this TCP port of the lab's on the host's loopback")
    add("--reach", **ports, help=f"show this TCP port of the host's loopback at {HOST_ADDRESS}")
    add("--console", action="store_true", help="copy the kernel's console to stderr")
    return parser


def _plan(options: argparse.Namespace) -> Plan:
    if options.no_cgroup and not options.user:
        raise LabError("Root can always make cgroups.", "Add --user to --no-cgroup.")
    python = environment.find_interpreter(options.python)
    caches, prefix = firecracker.prepare(python) if options.firecracker else ([], [])
    shares = environment.shares(python, [*options.share, *caches])
    # With the runner's own id, the user can read a checkout that is closed to others.
    uid = os.getuid() or 1000
    delegate = options.user and not (options.no_cgroup or options.systemd)
    env = {
        "PATH": environment.search_path(python),
        "HOME": "/home/lab" if options.user else "/root",
        "USER": "lab" if options.user else "root",
        "XDG_RUNTIME_DIR": f"/run/user/{uid if options.user else 0}",
        "LANG": "C.UTF-8",
        "PYTEST_ADDOPTS": "-o cache_dir=/tmp/pytest-cache",  # The checkout is read-only.
        "ISOLATE_LAB": "1",
    }
    if delegate:
        env["ISOLATE_CGROUP"] = "/sys/fs/cgroup/lab"
    return Plan(
        command=[*prefix, *options.command],
        cwd=Path.cwd() if any(map(Path.cwd().is_relative_to, shares)) else environment.CHECKOUT,
        env=env | dict(options.env),
        shares=shares,
        links=environment.links(python, shares),
        as_user=options.user,
        uid=uid,
        delegate=delegate,
        systemd=options.systemd,
        kernel=options.kernel,
        modules=options.module,
        kernel_args=options.kernel_arg,
        published=options.publish,
        reached=options.reach,
        memory_mib=options.memory,
        disk_mib=options.disk,
        cpus=options.cpus,
        timeout=options.timeout,
        show_console=options.console,
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value
