"""The frameworks run for real, but nothing of theirs may leave this machine or stay on it."""

import ipaddress
import os
import sys

import pytest

# Some are read on import, so they are set before any test module loads.
os.environ.update(
    HARBOR_TELEMETRY="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    INSPECT_DISPLAY="none",
    LANGCHAIN_TRACING_V2="false",
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    OTEL_SDK_DISABLED="true",
)

REFUSED = []


def is_local(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in (None, "", "localhost", b"localhost")


def refuse_other_hosts(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto", "socket.sendmsg") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if not is_local(host):
        REFUSED.append(host)
        raise PermissionError(f"A test tried to reach {host!r}")


sys.addaudithook(refuse_other_hosts)


@pytest.fixture(autouse=True)
def _stays_local():
    """A framework may swallow the refusal, so it is judged here."""
    yield
    hosts, REFUSED[:] = REFUSED[:], []
    assert not hosts


@pytest.fixture(scope="session", autouse=True)
def _own_state(tmp_path_factory):
    """Where the frameworks keep traces and snapshots."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("XDG_DATA_HOME", "XDG_STATE_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"
