"""What a token's calls take of the server besides their sandbox: threads, its disk and its log."""

import asyncio
import contextlib
import gc
import json

import httpx
import pytest

from isolate import Mount, Policy
from isolate.service.core.callers import Caller, Ceilings
from isolate.service.core.narrowing import NamedPolicy
from isolate.service.core.service import Service
from isolate.service.core.store import Store
from isolate.service.protocol import streams
from isolate.service.server import auth
from isolate.service.server.app import App
from isolate.service.server.config import Bounds

from .serving import TOKEN
from .test_core import in_a_loop

ADA = Caller("ada", ceilings=Ceilings(disk=4 << 20))
SMALL = {"arguments": {"limits": {"disk": "1MiB"}}}


@contextlib.asynccontextmanager
async def served(folder, **options):
    """The service, and a client of its routes in this process. It has one sandbox, named "a"."""
    service = Service(Store(folder / "state"), callers=[ADA], **options)
    app = App(service, {auth.digest(TOKEN.encode()): ADA}, hosts=None, bounds=Bounds())
    address = {"base_url": "http://localhost/v1/sandboxes", "headers": {"x-api-key": TOKEN}}
    async with service.running(), httpx.AsyncClient(transport=httpx.ASGITransport(app), **address) as web:
        (await web.put("/a", json=SMALL)).raise_for_status()
        yield service, web


@in_a_loop
async def test_one_verify_runs_at_a_time(tmp_path, monkeypatch):
    steps = []

    async def verify(sandbox):
        steps.append("begin")
        await asyncio.sleep(0.05)
        steps.append("end")

    monkeypatch.setattr("isolate.AsyncSandbox.verify", verify)
    async with served(tmp_path) as (_, web):
        await asyncio.gather(web.post("/a/verify"), web.post("/a/verify"))
    assert steps == ["begin", "end"] * 2


@in_a_loop
async def test_marks_count_against_the_ceiling_on_disk_while_they_are_kept(tmp_path):
    async with served(tmp_path) as (service, web):
        await web.post("/a/exec", json={"argv": ["truncate", "--size=3M", "sparse"]})
        assert [(await web.post("/a/mark")).status_code for _ in range(2)] == [200, 429]
        assert service.holding("ada").disk == 4 << 20
        await web.delete("/a")
        gc.collect()
        assert service.holding("ada").disk == 0


@in_a_loop
async def test_an_uploaded_snapshot_counts_at_its_real_size(tmp_path):
    async with served(tmp_path) as (service, web):
        body = json.dumps(SMALL).encode() + b"\n" + bytes(4 << 20)
        reply = await web.put("/b", content=body, headers={b"content-type": streams.STREAM})
        assert (reply.status_code, service.holding("ada").disk) == (429, 1 << 20)
        assert not list((service.store.directory / "scratch").iterdir())


@in_a_loop
async def test_a_doubt_about_a_mount_goes_to_the_servers_log(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    named = NamedPolicy(policy=Policy(mounts=[Mount(shared, "/data", exclude=["absent"])]))
    async with served(tmp_path, policies={"data": named}) as (_, web):
        with pytest.warns(UserWarning, match="matches nothing"):
            reply = await web.put("/b", json={"arguments": {**SMALL["arguments"], "policy": "data"}})
    assert (reply.status_code, str(shared) in reply.text) == (200, False)
