"""What the second release wrote, or read, still opens whole. Never write the files in second/ again."""

import asyncio
import contextlib
import json
import platform
import shutil
import tarfile
from pathlib import Path

import httpx
import pytest

from isolate import BackendUnavailableError, Limits, Policy, Sandbox, build
from isolate.images import tag
from isolate.images.build_cache import BuildCache
from isolate.service.core.callers import Caller, Ceilings
from isolate.service.core.narrowing import NamedPolicy
from isolate.service.core.service import Service
from isolate.service.core.store import Store
from isolate.service.server.app import App
from isolate.service.server.config import Bounds, read_config
from tests.backends import require, skip_if_unavailable
from tests.service.serving import TOKEN
from tests.support import built

HERE = Path(__file__).parent / "second"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    with built.cache(tmp_path / "cache", monkeypatch):
        yield


@pytest.fixture
def config(monkeypatch):
    monkeypatch.setenv("ISOLATE_TOKEN", TOKEN)
    return read_config(HERE / "server.toml")


@pytest.fixture
def state(tmp_path):
    shutil.copytree(HERE / "state", tmp_path / "state").chmod(0o700)
    return tmp_path / "state"


@contextlib.asynccontextmanager
async def served(state, config):
    service = Service(Store(state), policies=config.policies, callers=config.callers.values())
    transport = httpx.ASGITransport(App(service, config.callers, hosts=None, bounds=config.bounds))
    address = {"base_url": "http://localhost", "headers": {"x-api-key": TOKEN}}
    async with service.running(), httpx.AsyncClient(transport=transport, **address) as web:

        async def ask(method, path, **body):
            return (await web.request(method, path, json=body or None)).raise_for_status().json()

        yield ask


def test_a_policy_file():
    limits = Limits(disk=10 << 30, disk_bandwidth=50 * 10**6, disk_iops=1000)
    assert Policy.from_file(HERE / "policy.toml") == Policy(
        storage="disk", syscalls="debug", as_built=True, allow_install=True, gpus=[0, 1], limits=limits
    )


def test_a_servers_configuration(config):
    assert (config.hosts, config.ceilings, config.bounds) == (
        ("*.sandboxes.example.test",),
        Ceilings(sandboxes=500, memory=256 << 30, disk=1 << 40),
        Bounds(body=4 << 20, stall=30, connections=100),
    )
    assert config.policies["data"] == NamedPolicy(
        policy=Policy(limits=Limits(memory=1 << 30, lifetime=86400)),
        backend="process",
        image="localhost/data:1",
        images=("localhost/data:2",),
        preload=("json",),
        idle=7200,
    )
    chat = Caller(
        "chat", ceilings=Ceilings(sandboxes=100, memory=8 << 30, disk=200 << 30), policies=frozenset(["data"])
    )
    assert set(config.callers.values()) == {Caller("default"), chat, Caller("other")}


def test_paused_sandboxes_snapshots_and_templates(state, config):
    require("process")

    async def check():
        async with served(state, config) as ask:
            assert (await ask("GET", "/v1/sandboxes/chat"))["result"]["labels"] == {"user": "ada"}
            code = "import os; [open('note').read(), os.environ.get('CI')]"
            chat = (await ask("POST", "/v1/sandboxes/chat/run", code=code))["result"]
            assert (chat["value"], chat["state_lost"]) == (["kept", "true"], True)
            assert (await ask("POST", "/v1/sandboxes/chat/describe"))["result"]["network"]["allow"] == [
                "a.test"
            ]

            (paused,) = await ask("GET", "/v2/sandboxes")
            assert (paused["state"], paused["metadata"]) == ("paused", {"made": "by E2B's SDK"})
            resumed = await ask("POST", f"/sandboxes/{paused['sandboxID']}/connect", timeout=60)
            for each in resumed, await ask("POST", "/sandboxes", templateID="saved"):
                found = await ask("POST", f"/v1/sandboxes/{each['sandboxID']}/run", code=code)
                assert found["result"]["value"] == ["from E2B", None]

            template = await ask("GET", "/templates/aliases/mine")
            tags = await ask("GET", f"/templates/{template['templateID']}/tags")
            assert [each["tag"] for each in tags] == ["default"]

    asyncio.run(check())


@pytest.mark.parametrize("kind", ["sandboxes", "snapshots", "templates"])
def test_a_later_record_is_refused_and_left(state, config, kind):
    record = next((state / kind).glob("*/record.json"))
    record.write_text(json.dumps({"version": 2, "all else": "is new"}))
    before = set(state.glob("*/*/*"))
    with pytest.raises(BackendUnavailableError, match="stored in version 2, and this release reads 1"):
        asyncio.run(served(state, config).__aenter__())
    assert set(state.glob("*/*/*")) == before


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the image is for amd64")
def test_a_snapshot_of_an_image_as_it_was_built(cache, tmp_path):
    tag(str(HERE / "image.tar"), "localhost/released:2")
    arguments = {"image": "localhost/released:2", "as_built": True, "restore": HERE / "format-2.snapshot"}
    with skip_if_unavailable("process"), Sandbox("process", **arguments) as sb:
        found = {each.name: sb.files.read_text(f"/srv/{each.name}") for each in sb.files.list("/srv")}
        assert found == {"kept": "as built\n", "new": "by root"}
        sb.snapshot(tmp_path / "again")  # the image has no program to show owners with
    with tarfile.open(tmp_path / "again") as again:
        owners = {Path(member.name).name: member.uid for member in again}
    assert (owners["new"], owners["own"]) == (0, 70)


def test_the_cache_of_a_build(cache):
    """A release that raises the cache's version has only to leave these steps alone."""
    shutil.copytree(HERE / "steps-v1", Path(BuildCache().path).with_name("steps-v1"))
    lines = []
    build(HERE / "context", backend="process", on_progress=lines.append)
    assert ("  cached" in lines) == BuildCache().path.endswith("steps-v1")
