"""A client that is not trusted can only narrow a named policy."""

import json
import os

import attrs
import pytest

from isolate import Limits, Mount, Network, Policy, PolicyError, Secret
from isolate.backends import Gvisor
from isolate.service import arguments
from isolate.service.core import narrowing
from isolate.service.core.callers import Caller
from isolate.service.core.narrowing import NamedPolicy
from isolate.service.core.refusal import Widening


@pytest.fixture
def named(tmp_path):
    policy = Policy(
        mounts=[Mount(tmp_path, "/data")],
        env={"A": "1"},
        network=Network(["*.example.com", "db.test:5432"], {"db.test": "10.0.0.5"}),
        secrets=[Secret("KEY", "the-value", ["api.example.com"])],
        limits=Limits(memory="1GiB", cpus=2, timeout=60, lifetime="1h"),
        storage="memory",
        require={"seccomp"},
        apparmor="isolate",
    )
    return NamedPolicy(policy=policy, backend="process", images=("python:3",), preload=("json",))


def settle(named, *, trusted=False, **keywords):
    sent = json.loads(json.dumps(arguments.encode(**keywords)))
    return narrowing.settings_of(named, sent, trusted=trusted)


def test_every_field_of_a_policy_has_a_rule():
    assert narrowing.RULES.keys() == {field.alias for field in attrs.fields(Policy)}


def test_a_field_without_a_rule_is_the_servers_alone(named, monkeypatch):
    monkeypatch.delitem(narrowing.RULES, "env")
    with pytest.raises(Widening):
        settle(named, env={"B": "2"})


def test_settings_that_would_hold_the_server_up_are_refused(named):
    with pytest.raises(PolicyError, match="keep to 1000 entries"):
        settle(named, network=Network([f"{number}.example.com" for number in range(1001)]))
    with pytest.raises(PolicyError, match="workdir: a path has 4095 characters at most"):
        narrowing.settings_of(named, {"workdir": "/a" * 2048}, trusted=False)


def test_a_refusal_shows_the_limit_as_one_would_write_it(named):
    with pytest.raises(Widening, match="allows '1GiB' at most"):
        settle(named, limits=Limits(memory="4GiB"))
    with pytest.raises(Widening, match="allows 2 at most"):
        settle(named, limits=Limits(cpus=3))


WIDER = [
    ("mounts", {"mounts": [Mount(os.path.dirname(__file__))]}),
    ("devices", {"devices": ["/dev/null"]}),
    ("gpus", {"gpus": "all"}),
    ("gpus", {"gpus": [0]}),
    ("secrets", {"secrets": [Secret("MINE", "x", ["api.example.com"])]}),
    ("gpus", {"gpus": [0]}),
    ("apparmor", {"apparmor": "other"}),
    ("workdir", {"workdir": "/data/inner"}),
    ("allow_root", {"allow_root": True}),
    ("as_built", {"as_built": True}),
    ("syscalls", {"syscalls": "debug"}),
    ("storage", {"storage": "disk"}),
    ("limits.memory", {"limits": Limits(memory="2GiB")}),
    ("limits.memory", {"limits": Limits(memory=None)}),
    ("limits.cpus", {"limits": Limits(cpus=3)}),
    ("limits.processes", {"limits": Limits(processes=None)}),
    ("limits.disk", {"limits": Limits(disk="2GiB")}),
    ("limits.output", {"limits": Limits(output="1GiB")}),
    ("limits.timeout", {"limits": Limits(timeout=None)}),
    ("limits.lifetime", {"limits": Limits(lifetime="2h")}),
    ("network.allow", {"network": Network(["*"])}),
    ("network.allow", {"network": Network(["10.0.0.5:5432"])}),
    ("network.hosts", {"network": Network(["a.example.com"], {"a.example.com": "127.0.0.1"})}),
    ("backend", {"backend": "landlock"}),
    ("backend", {"backend": Gvisor(runsc="/bin/true")}),
    ("image", {"image": "/"}),
    ("preload", {"preload": ["this"]}),
]


@pytest.mark.parametrize(("setting", "wish"), WIDER)
def test_a_client_cannot_widen_its_policy(named, setting, wish):
    with pytest.raises(Widening, match=f"^{setting}: .* pick another policy"):
        settle(named, **wish)
    assert settle(named, trusted=True, **wish) != settle(named)


@pytest.mark.parametrize("setting", ["mounts", "devices"])
def test_a_refusal_does_not_tell_whether_a_host_path_exists(named, setting, tmp_path):
    messages = set()
    for path in (str(tmp_path), "/dev/null", str(tmp_path / "missing")):
        with pytest.raises(Widening) as caught:
            narrowing.settings_of(named, {setting: [{"source": path}, path]}, trusted=False)
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_what_is_narrower_is_given_and_the_rest_stays(named):
    settings = settle(
        named,
        backend="gvisor",
        image="python:3",
        preload=[],
        env={"B": "2"},
        require={"cgroup"},
        syscalls="strict",
        limits=Limits(memory="64MiB"),
        network=Network(["db.test:5432"]),
    )
    assert (settings.backend.name, settings.image) == ("gvisor", "python:3")
    assert settings.policy == attrs.evolve(
        named.policy,
        env={"A": "1", "B": "2"},
        require={"cgroup", "seccomp"},
        syscalls="strict",
        limits=attrs.evolve(named.policy.limits, memory="64MiB"),
        network=Network(["db.test:5432"], {"db.test": "10.0.0.5"}),
        secrets=[],
    )


def test_a_whole_policy_gives_up_what_it_does_not_have(named):
    policy = settle(named, policy=Policy()).policy
    assert (policy.mounts, policy.secrets, policy.network) == ((), (), Network())
    assert (policy.apparmor, policy.limits) == ("isolate", named.policy.limits)


def test_a_policy_crosses_unchanged(named):
    for policy in (named.policy, Policy(), Policy(as_built=True), Policy(limits=Limits(memory=None))):
        assert settle(NamedPolicy(), trusted=True, policy=policy).policy == policy


def test_a_token_is_offered_only_its_own_policies(named):
    caller, policies = Caller("ada", policies=frozenset({"small"})), {"small": named, "large": NamedPolicy()}
    assert narrowing.pick(caller, policies, {"policy": "small"}) is named
    with pytest.raises(PolicyError, match=r"none named 'large'. Choose from: small\.$"):
        narrowing.pick(caller, policies, {"policy": "large"})
