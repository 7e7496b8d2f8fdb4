"""What the service's core and server parse. `targets` registers these."""

import contextlib
import json
import math
import tempfile
from pathlib import Path

import attrs

from isolate import Limits, Network, Policy, SandboxError
from isolate.policy.network import rules_of
from isolate.service.core import narrowing, requests
from isolate.service.core.callers import Caller
from isolate.service.core.refusal import Refusal
from isolate.service.server import auth, config

_OFFERED = Policy(
    network=Network(["*.a.test", "db.test:5432"], {"db.test": "10.0.0.5"}),
    limits=Limits(memory="1GiB", cpus=2, lifetime=600),
)
_NAMED = narrowing.NamedPolicy(policy=_OFFERED, backend="process")
_TOKEN = b"e2b_0123456789abcdef"


def clients_arguments(data):
    try:
        arguments = json.loads(data)
    except (ValueError, RecursionError):
        return
    with contextlib.suppress(SandboxError):
        requests.check_size(arguments)
        named = narrowing.pick(Caller("a"), {"default": _NAMED}, arguments)
        settings = narrowing.settings_of(named, arguments, trusted=False)
        policy = settings.policy
        assert not any([policy.mounts, policy.devices, policy.secrets, policy.allow_root])
        assert not any([settings.image, settings.preload, policy.apparmor, policy.syscalls == "debug"])
        assert all(map(rules_of(_OFFERED.network).covers, rules_of(policy.network).allowed))
        assert policy.network.hosts.items() <= _OFFERED.network.hosts.items()
        for limit, most in zip(attrs.astuple(policy.limits), attrs.astuple(_OFFERED.limits), strict=True):
            assert (limit or math.inf) <= (most or math.inf)


def server_config(data):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(SandboxError):
        Path(folder, "server.toml").write_bytes(data)
        assert not any(
            caller.trusted for caller in config.read_config(Path(folder, "server.toml")).callers.values()
        )


def request_headers(data):
    headers = dict(line.partition(b": ")[::2] for line in data.split(b"\n"))
    assert not auth.identify(headers, {auth.digest(_TOKEN): Caller("a")}) or _TOKEN in data
    with contextlib.suppress(Refusal):
        auth.refuse_browsers(headers, ["*.a.test"])
        assert b"origin" not in headers


SEEDS = {
    clients_arguments: (
        '{"policy": "default", "backend": "gvisor", "env": {"A": "b"}, "mounts": [], "syscalls": "strict", '
        '"limits": {"memory": "64MiB", "cpus": 1, "timeout": 300}, "network": {"allow": ["b.a.test"]}}',
        '{"allow_root": false, "workdir": "/w", "require": ["cgroup"], "storage": "disk", "preload": [], '
        '"image": null, "network": {"allow": ["db.test:5432"], "hosts": {}}, "limits": {"lifetime": "1m"}}',
    ),
    server_config: (
        'version = 1\nhosts = ["a.test"]\nceilings = {memory = "1GiB"}\nrequests = {stall = 5}\n'
        '[policies.a]\nbackend = "process"\npool = 1\nidle = "1h"\nimages = ["b"]\nlimits = {cpus = 1}\n'
        f'[tokens.b]\nsha256 = "{"0" * 64}"\npolicies = ["a"]\nsandboxes = 2\n',
    ),
    request_headers: (b"host: b.a.test:80\nauthorization: Bearer " + _TOKEN, "host: [::1]:80\nx-api-key: b"),
}
