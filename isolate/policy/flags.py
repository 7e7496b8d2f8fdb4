"""The flags that choose a backend and a policy, shared by every command that starts a sandbox."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import click

from ..errors import PolicyError, suggest
from . import Limits, Mount, Network, Policy, Secret
from .mount import MODES
from .network import secret_from_environment

Command = TypeVar("Command", bound=Callable[..., Any])

_OPTIONS = (
    click.option("--backend", "-b", metavar="NAME", help="The depth of isolation. [default: process]"),
    click.option("--image", metavar="IMAGE", help="An OCI image, instead of your own programs and Python."),
    click.option("--restore", metavar="FILE", help="A snapshot to start from."),
    click.option("--policy", metavar="FILE", help="A TOML or JSON policy. Flags add to it, or override it."),
    click.option(
        "--mount",
        "-m",
        "mounts",
        multiple=True,
        metavar="SOURCE[:TARGET][:MODE]",
        help="Show a host path. MODE is ro (the default), copy or rw. "
        "Add ,allow-credentials to show your home, or its keys.",
    ),
    click.option("--workdir", "-w", metavar="PATH", help="Where the code starts. [default: /workspace]"),
    click.option(
        "--env", "-e", multiple=True, metavar="NAME[=VALUE]", help="Set a variable, or pass yours in."
    ),
    click.option("--allow", multiple=True, metavar="HOST[:PORT]", help="Let the code connect to a host."),
    click.option(
        "--add-host", multiple=True, metavar="NAME=ADDRESS", help="Pin a name, even to a private address."
    ),
    click.option(
        "--secret",
        "secrets",
        multiple=True,
        metavar="NAME@HOST[,HOST]",
        help="Send your variable NAME to these hosts, without letting the code read it.",
    ),
    click.option("--memory", metavar="SIZE", help="Such as 512MiB. [default: 2GiB]"),
    click.option("--cpus", metavar="CORES", help="May be a fraction."),
    click.option("--processes", metavar="COUNT", help="Processes and threads. [default: 512]"),
    click.option("--disk", metavar="SIZE", help="For the sandbox's own files. [default: 1GiB]"),
    click.option("--storage", metavar="memory|disk", help="Where those are. [default: memory, if they fit]"),
    click.option("--disk-bandwidth", metavar="SIZE", help="Bytes a second, for files on disk."),
    click.option("--disk-iops", metavar="COUNT", help="Reads or writes a second, for files on disk."),
    click.option("--timeout", metavar="SECONDS", help="Or none. [default: 300]"),
    click.option(
        "--syscalls",
        metavar="default|strict|debug",
        help="strict forbids new processes and sockets. debug allows debuggers.",
    ),
    click.option("--allow-root", is_flag=True, default=None, help="Allow other users than `sandbox`."),
    click.option("--as-built", is_flag=True, default=None, help="Keep the image's owners, USER and WORKDIR."),
    click.option("--allow-install", is_flag=True, default=None, help="Let a cell use `%pip install`."),
    click.option("--device", "devices", multiple=True, metavar="PATH", help="Pass a host device in."),
    click.option("--gpus", metavar="all|none|INDEX[,INDEX]", help="Pass NVIDIA GPUs in, with their driver."),
    click.option("--apparmor", metavar="PROFILE", help="Run under this AppArmor profile."),
    click.option("--selinux", metavar="LABEL", help="Run under this SELinux type or context."),
    click.option("--require", multiple=True, metavar="LAYER", help="Fail without it, as with cgroup."),
)


def sandbox_options(command: Command) -> Command:
    """The command takes them as `**flags`, and hands them to `sandbox_arguments`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def install_option(command: Command) -> Command:
    """For the commands in which `--install` does not name a package."""
    return click.option("--install", "may_install", is_flag=True, help="The same as --allow-install.")(
        command
    )


def sandbox_arguments(flags: dict[str, Any]) -> dict[str, Any]:
    """The keywords for `Sandbox`."""
    base = Policy.from_file(flags["policy"]) if flags["policy"] is not None else Policy()

    def given(*names: str) -> dict[str, Any]:
        return {name: flags[name] for name in names if flags.get(name) is not None}

    policy = attrs.evolve(
        base,
        mounts=[*base.mounts, *map(_mount, flags["mounts"])],
        env={**base.env, **dict(map(_variable, flags["env"]))},
        network=Network(
            [*base.network.allow, *flags["allow"]],
            {**base.network.hosts, **dict(map(_pin, flags["add_host"]))},
        ),
        secrets=[*base.secrets, *map(_secret, flags["secrets"])],
        devices=[*base.devices, *flags["devices"]],
        gpus=base.gpus if flags.get("gpus") is None else _gpus(flags["gpus"]),
        require=[*base.require, *flags["require"]],
        allow_install=bool(base.allow_install or flags["allow_install"] or flags.get("may_install")),
        limits=attrs.evolve(base.limits, **given(*attrs.fields_dict(Limits))),
        **given("workdir", "storage", "syscalls", "allow_root", "as_built", "apparmor", "selinux"),
    )
    return {"backend": flags["backend"], "policy": policy, "image": flags["image"], **given("restore")}


def _mount(text: str) -> Mount:
    spelled, opted_in = re.subn(r"[:,]allow[-_]credentials$", "", text)
    source, *rest = spelled.split(":")
    mode: Any = rest.pop() if len(rest) == 2 or (rest and rest[-1] in MODES) else "ro"
    if len(rest) > 1:
        raise PolicyError(
            f"--mount: {text!r} is not SOURCE[:TARGET][:MODE]. For a path with a colon, use --policy."
        )
    if rest and not rest[0].startswith("/"):
        raise PolicyError(
            f"--mount: {rest[0]!r} is neither an absolute path nor a mode. {suggest(rest[0], MODES)}"
        )
    return Mount(source, rest[0] if rest else None, mode, allow_credentials=bool(opted_in))


def _gpus(text: str) -> Any:
    words = [word.strip() for word in text.lower().split(",")]
    if words in (["all"], ["none"]):
        return "all" if words == ["all"] else ()
    if not all(re.fullmatch("[0-9]{1,9}", word) for word in words):
        raise PolicyError(f"--gpus: cannot read {text!r}. Write all, none, or indices such as 0,1.")
    return list(map(int, words))


def _pin(text: str) -> tuple[str, str]:
    name, equals, address = text.partition("=")
    if not equals:
        raise PolicyError(f"--add-host: {text!r} is not NAME=ADDRESS, as in db.internal=10.0.0.5.")
    return name, address


def _secret(text: str) -> Secret:
    name, at, hosts = text.partition("@")
    if not at or "=" in name:
        raise PolicyError(
            "--secret: write it like API_KEY@api.example.com. The value comes from your variable of that "
            "name, since other users can read a command line."
        )
    return secret_from_environment(name, name, hosts.split(","))


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise PolicyError(f"--env: {name} is not set here. Give it a value, as in {name}=VALUE.")
    return name, value if equals else os.environ[name]
