"""The pure parts. The addresses here are only ever strings."""

import json
import pickle
import subprocess
import sys
from ipaddress import ip_address

import attrs
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from isolate import Network, Policy, PolicyError, Secret
from isolate.policy.addresses import is_public, parse_host, parse_target, spell
from isolate.policy.network import rules_of
from tests.host import CHECKOUT

NOT_PUBLIC = """
0.0.0.0 10.1.2.3 100.64.0.1 100.100.100.200 127.0.0.1 127.9.9.9 168.63.129.16 169.254.169.254 172.16.0.1
172.31.255.255 192.0.0.192 192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::7f00:1
::ffff:127.0.0.1 ::ffff:10.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2001::1 2001:db8::1 2002:7f00:1:: fc00::1
fd00:ec2::254 fe80::1 fec0::1 ff02::1
"""
PUBLIC = """
1.1.1.1 100.63.255.255 100.128.0.0 172.32.0.0 223.255.255.255 2606:4700::1 ::ffff:1.1.1.1
64:ff9b::101:101
"""


def test_which_addresses_are_public():
    assert [
        text for text in NOT_PUBLIC.split() + PUBLIC.split() if is_public(ip_address(text))
    ] == PUBLIC.split()


@pytest.mark.parametrize(
    "name",
    [
        *(
            "",
            ".",
            "a..b",
            ".a",
            "a..",
            "-a.b",
            "a b",
            "a\0.b",
            "a\n",
            "a/b",
            "u@a",
            "a%00",
            "a\\b",
            "[a]",
            "*.a",
        ),
        *("\N{KELVIN SIGN}.test", "a\N{IDEOGRAPHIC FULL STOP}b", "a" * 64, "a." * 127 + "aa"),
        *(
            "127.1",
            "2130706433",
            "0x7f000001",
            "0x7f.0.0.1",
            "0177.0.0.1",
            "[127.0.0.1]",
            "fe80::1%lo",
            "[[::1]]",
        ),
    ],
)
def test_odd_names_are_refused(name):
    with pytest.raises(ValueError, match=r"valid|xn--"):
        parse_host(name)


@hypothesis_settings(derandomize=True, deadline=None, database=None)
@given(st.text("aZ09x.-:[]f%", max_size=12) | st.text())
def test_a_host_is_refused_or_has_one_spelling(text):
    try:
        host = parse_host(text)
    except ValueError:
        return
    assert parse_target(f"{spell(host)}:1") == (host, 1)


@pytest.mark.parametrize(
    ("entry", "allowed", "denied"),
    [
        ("API.Test.", "api.test:80 Api.TEST.:443", "api.test:8443 x.api.test:80 xapi.test:80 api.test.x:80"),
        ("*.a.test:8443", "b.a.test:8443 c.b.a.test:8443", "a.test:8443 ba.test:8443 b.a.test:443"),
        ("*", "a.test:443 1.1.1.1:80", "a.test:22 10.0.0.1:80 [::1]:80 [::ffff:127.0.0.1]:80"),
        ("a.test:*", "a.test:1 a.test:65535", "b.test:1"),
        ("10.0.0.0/8:5432", "10.9.9.9:5432 [::ffff:10.0.0.1]:5432", "11.0.0.1:5432 10.0.0.1:80 a.test:5432"),
        ("::1", "[::1]:80", "[::2]:80 127.0.0.1:80"),
        ("[fd00::/8]:22", "[fd00::1]:22", "[fe00::1]:22"),
    ],
)
def test_what_an_entry_allows(entry, allowed, denied):
    network = Network([entry])
    targets = f"{allowed} {denied}".split()
    assert [t for t in targets if rules_of(network).allows(parse_target(t))] == allowed.split()
    assert Network(network.allow) == network


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"allow": ["https://API.test/v1?q=1"]}, "not a URL. Write 'api.test'"),
        ({"allow": ["https://me:hunter2@api.test:8443/"]}, "Write 'api.test:8443'"),
        ({"allow": ["api.test/v1"]}, "Write 'api.test'"),
        ({"allow": "api.test"}, "expected a list"),
        ({"allow": ["a.test,b.test"]}, "not a valid host name"),
        ({"allow": [""]}, "Write it like"),
        ({"allow": [443]}, "must be text"),
        ({"allow": ["api.*.test"]}, "whole labels"),
        ({"allow": ["*api.test"]}, "whole labels"),
        ({"allow": ["a.test:0"]}, "from 1 to 65535"),
        ({"allow": ["a.test:"]}, "from 1 to 65535"),
        ({"allow": ["10.0.0.1/8"]}, "host bits"),
        ({"allow": ["bücher.test"]}, "xn--"),
        ({"alow": []}, "Did you mean 'allow'"),
        ({"hosts": {"a.test": "b.test"}}, "to an address"),
        ({"hosts": {"a.test": "10.0.0.1:80"}}, "put ports in `allow`"),
        ({"hosts": {"a.test": "10.0.0.1", "A.test.": "10.0.0.2"}}, "two addresses"),
    ],
)
def test_a_bad_entry_shows_the_right_form(settings, words):
    with pytest.raises(PolicyError) as caught:
        Network(**settings)
    assert words in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("now", "narrower", "wider"),
    [
        (["*"], ["a.test", "*.a.test:443", "1.1.1.1", "*:80"], ["a.test:22", "10.0.0.1", "0.0.0.0/1", "*:*"]),
        (["*.a.test"], ["b.a.test", "*.b.a.test", "*.a.test"], ["a.test", "*", "*.test", "*.ba.test"]),
        (["a.test:80", "a.test:443"], ["a.test"], ["a.test:*", "*.a.test"]),
        (["10.0.0.0/16:*"], ["10.0.1.0/24:*", "10.0.0.1"], ["10.0.0.0/8", "a.test", "*"]),
        ([], [], ["a.test"]),
    ],
)
def test_only_narrowing_is_allowed(now, narrower, wider):
    rules = rules_of(Network(now, {"a.test": "10.0.0.1"}))
    assert rules.narrowed(rules_of(Network(narrower))).pins == rules.pins
    for network in [*(Network([entry]) for entry in wider), Network([], {"a.test": "10.0.0.2"})]:
        with pytest.raises(PolicyError, match=r"widen|new address"):
            rules.narrowed(rules_of(network))


def test_a_secret_shows_nowhere():
    secret = Secret("KEY", "hunter2", hosts=["API.test"])
    policy = Policy(network=Network(["*.test"]), secrets=[secret])
    texts = [
        repr(policy),
        str(secret),
        repr(attrs.asdict(policy)),
        json.dumps(attrs.asdict(policy), default=str),
    ]
    assert not [text for text in texts if "hunter2" in text or "KEY" not in text]
    assert pickle.loads(pickle.dumps(policy)) == attrs.evolve(policy) == policy
    assert hash(policy) == hash(attrs.evolve(policy))
    assert secret != Secret("KEY", "hunter3", hosts=["api.test"])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Secret("sk-hunter2", "KEY", ["a.test"]), "variable's name"),
        (lambda: Secret("KEY", "hunter2\n", ["a.test"]), "strip it"),
        (lambda: Secret("KEY", None, ["a.test"]), "empty"),
        (lambda: Secret("KEY", "hunter2"), "name each host"),
        (lambda: Secret("KEY", "hunter2", ["*.a.test"]), "exactly"),
        (lambda: Policy(secrets={"KEY": "hunter2"}), "expected a list"),
        (lambda: Policy(secrets=[("KEY", "hunter2")]), "expected a list"),
        (lambda: Policy(secrets=[Secret("KEY", "hunter2", ["a.test"])]), "does not allow 'a.test'"),
        (lambda: Policy(env={"KEY": ""}, secrets=[Secret("KEY", "hunter2", ["a.test"])]), "has this name"),
        (lambda: Policy(network=["a.test"]), "not a Network"),
    ],
)
def test_a_bad_secret_is_explained_without_its_value(make, words):
    with pytest.raises(PolicyError, match=words) as caught:
        make()
    assert "hunter2" not in str(caught.value)


def test_a_policy_file_names_a_variable_and_never_holds_the_value(tmp_path, monkeypatch):
    file = tmp_path / "policy.toml"
    head = '[network]\nallow = ["a.test"]\nhosts = {"a.test" = "10.0.0.1"}\n'
    head += '[[secrets]]\nname = "KEY"\nhosts = ["a.test"]\n'
    monkeypatch.setenv("KEY", "one")
    monkeypatch.setenv("MINE", "two")
    for tail, value in (("", "one"), ('from_env = "MINE"', "two")):
        file.write_text(head + tail)
        network = Network(["a.test"], {"a.test": "10.0.0.1"})
        assert Policy.from_file(file) == Policy(network=network, secrets=[Secret("KEY", value, ["a.test"])])
    for tail, words in (
        ('value = "hunter2"', "never holds"),
        ('from_env = "hunter2"', "variable for it set"),
    ):
        file.write_text(head + tail)
        with pytest.raises(PolicyError, match=words) as caught:
            Policy.from_file(file)
        assert "hunter2" not in str(caught.value)


def test_a_sandbox_without_a_network_loads_none_of_it(backend):
    code = (
        "import isolate, sys\n"
        "with isolate.Sandbox('process', network=isolate.Network([])) as sb: sb.run('1').check()\n"
        "print({'h11', 'cryptography', 'installer', 'isolate.network.proxy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=CHECKOUT, text=True) == "set()\n"
