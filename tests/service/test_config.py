"""The server's configuration file."""

import hashlib

import pytest

from isolate import PolicyError
from isolate.service.core.callers import Caller, Ceilings
from isolate.service.server.config import Bounds, check_offered, read_config
from tests.host import CHECKOUT
from tests.support import docs

ADA, BOB, EVE = (f"e2b_{digit * 32}" for digit in "abe")


def digest(token):
    return hashlib.sha256(token.encode()).digest()


FILE = f"""\
version = 1
hosts = ["Sandboxes.example.com"]

[ceilings]
memory = "64GiB"

[requests]
stall = "5s"

[policies.data]
backend = "Process"
pool = 2
idle = "30m"
limits.memory = "1GiB"
mounts = [{{ source = "data", target = "/data" }}]

[tokens.ada]
from_env = "ADAS_TOKEN"
sandboxes = 3
policies = ["data"]

[tokens.bob]
from_file = "bob"

[tokens.eve]
sha256 = "{digest(EVE).hex().upper()}"
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAS_TOKEN", ADA)
    (tmp_path / "bob").write_bytes(f"\ufeff{BOB}\r\n".encode())
    (tmp_path / "data").mkdir()

    def read(text, encoding="utf-8"):
        (tmp_path / "server.toml").write_bytes(text.encode(encoding))
        return read_config(tmp_path / "server.toml")

    return read


def test_the_file_gives_tokens_policies_and_ceilings(read, tmp_path):
    config = read(FILE)
    assert config.callers == {
        digest(ADA): Caller("ada", ceilings=Ceilings(sandboxes=3), policies=frozenset({"data"})),
        digest(BOB): Caller("bob"),
        digest(EVE): Caller("eve"),
    }
    data = config.policies["data"]
    assert (data.backend, data.pool, data.idle, data.policy.limits.memory) == ("process", 2, 1800, 2**30)
    assert data.policy.mounts[0].source == (tmp_path / "data").resolve()
    assert config.ceilings == Ceilings(sandboxes=1000, memory=64 * 2**30)
    assert (config.bounds, config.hosts) == (Bounds(stall=5), ("sandboxes.example.com",))
    assert read(FILE.replace("\n", "\r\n"), "utf-8-sig") == read(FILE, "utf-16") == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2\nlater = true", "reads version 1, not 2"),
        ("[token.a]", "Did you mean 'tokens'"),
        ("[[tokens]]", r"as \[tokens.NAME\]"),
        (f"[tokens.a]\ntoken = '{ADA}'", "never holds a token"),
        (f"[tokens.a]\nfrom_env = '{ADA}'", "tokens.a: from_env: that variable is not set"),
        (f"[tokens.a]\nsha256 = '{ADA}'", "64 hex digits"),
        (f"[tokens.a]\nfrom_file = '{ADA}'", "cannot read it"),
        ("[tokens.a]\nfrom_file = 'server.toml'", "16 or more characters"),
        ("[tokens.a]\nfrom_file = 'bob'\n[tokens.b]\nfrom_file = 'bob'", "'a' has the same token"),
        ("[tokens.a]\nfrom_file = 'bob'\nmemmory = 1", "Did you mean 'memory'"),
        ("[ceilings]\nmemory = 512", "ceilings: memory: 512 is too small"),
        ("[policies.a]\nbackend = 'gvsor'", "policies.a: backend: .* Did you mean 'gvisor'"),
        ("[policies.a]\nmemory = '1G'", "policies.a: .*limits"),
        ("[policies.a]\npool = -1", "pool: -1 must be above 0"),
        ("[policies.a]\npreload = ['a b']", "not a module's name"),
        ("[policies.a]\nas_built = true", "there is no image"),
        ("hosts = ['https://a.example.com']", "without a scheme or port"),
    ],
)
def test_a_mistake_is_named_and_no_token_is_quoted(read, text, message):
    with pytest.raises(PolicyError, match=f"server.toml: .*{message}") as caught:
        read(text)
    assert ADA not in str(caught.value)


def test_a_token_cannot_list_a_policy_that_there_is_not(read):
    config = read(FILE.replace('["data"]', '["date"]'))
    with pytest.raises(PolicyError, match=r"tokens\.ada: there is no policy 'date'\. Did you mean 'data'"):
        check_offered(config, config.policies)


def test_the_manuals_file_is_read(read, monkeypatch):
    monkeypatch.setenv("CHAT_TOKEN", ADA)
    (text,) = docs.blocks(CHECKOUT / "docs/serving.md", 'toml title="server.toml"')
    assert read(text).policies["data"].pool == 4
