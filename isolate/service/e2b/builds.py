"""Building a template: it is named, its files are uploaded, and then its steps go through `isolate.build`."""

from __future__ import annotations

import asyncio
import contextlib
import io
import math
import secrets
import tempfile
import time
from pathlib import Path
from typing import Any

import attrs
from starlette.responses import Response

from ...builder import build_async
from ...errors import SandboxError
from ...images import inventory
from ..core import decisions, tasks
from ..core.callers import Caller, Holding
from ..core.refusal import Refusal
from ..core.service import Service
from . import policies, sandboxes, uploads
from .access import is_same
from .build_plan import Plan, plan_of
from .dockerfile import BASE_IMAGE, FILES_HASH
from .exchange import Exchange, explained, no_content, reply, timestamp
from .templates import DEFAULT_TAG, Built, Templates, checked_tags, limits_in, template_id

_MOST_UNFINISHED, _MOST_REMEMBERED = 4, 16
_SECONDS_TO_UPLOAD = _SECONDS_TO_BUILD = 3600
_MOST_LINES, _LONGEST_LINE = 5000, 1000
_MOST_ARCHIVES = 200


@attrs.define
class Build:
    """One that this service has been asked for. `cleanup` removes its uploads."""

    caller: Caller
    name: str
    tags: list[str]
    limits: dict[str, int]
    folder: Path
    cleanup: contextlib.ExitStack
    id: str = attrs.Factory(lambda: secrets.token_hex(16))
    token: str = attrs.field(factory=sandboxes.new_token, repr=False)
    status: str = "waiting"
    reason: str = ""
    lines: list[dict[str, str]] = attrs.Factory(list)
    archives: dict[str, bool] = attrs.Factory(dict)

    def say(self, line: str) -> None:
        if len(self.lines) <= _MOST_LINES:
            text = line[:_LONGEST_LINE] if len(self.lines) < _MOST_LINES else "The rest is left out."
            self.lines.append({"timestamp": timestamp(time.time()), "message": text, "level": "info"})

    def expire(self) -> None:
        if self.status == "waiting":
            self.end("error", "Its steps were never sent.")

    def end(self, status: str, reason: str = "") -> None:
        self.status, self.reason = status, reason
        self.cleanup.close()


class Builds:
    def __init__(self, service: Service, templates: Templates) -> None:
        self._service, self._templates = service, templates
        self._all: dict[str, Build] = {}

    def _own(self, exchange: Exchange) -> list[Build]:
        owner, template = exchange.caller.name, exchange.path["id"]
        builds = (build for build in self._all.values() if build.caller.name == owner)
        return [build for build in builds if template_id(owner, build.name) == template]

    def _find(self, exchange: Exchange) -> Build:
        for build in self._own(exchange):
            if build.id == exchange.path["build"]:
                return build
        raise Refusal(404, "There is no such build. One that a restart of the server cut short is forgotten.")

    async def begin(self, exchange: Exchange) -> Response:
        caller = exchange.caller
        request = (await exchange.fields()).only("name", "alias", "tags", "cpuCount", "memoryMB")
        name, _, tag = (request.get("name", "") or request.need("alias")).partition(":")
        tags = checked_tags([*filter(None, [tag]), *request.texts("tags")] or [DEFAULT_TAG])
        name, limits = self._templates.checked_name(name), limits_in(request)
        own = [build for build in self._all.values() if build.caller.name == caller.name]
        for build in own:
            if build.status == "waiting" and build.name == name:  # uploads name only the template
                build.end("error", "A later build of the same template took its place.")
        if sum(build.status in ("waiting", "building") for build in own) >= _MOST_UNFINISHED:
            raise Refusal(429, f"You have {_MOST_UNFINISHED} builds under way. Let one of them end first.")
        for build in [each for each in own if each.status in ("ready", "error")][:-_MOST_REMEMBERED]:
            del self._all[build.id]
        await self._templates.sweep()
        cleanup = contextlib.ExitStack()
        folder = cleanup.enter_context(
            tempfile.TemporaryDirectory(dir=self._service.store.directory / "scratch")
        )
        build = Build(caller, name, tags, limits, Path(folder), cleanup)
        self._all[build.id] = build
        expiry = asyncio.get_running_loop().call_later(_SECONDS_TO_UPLOAD, build.expire)
        cleanup.callback(expiry.cancel)
        names = {"templateID": template_id(caller.name, name), "buildID": build.id, "names": [name]}
        return reply({**names, "aliases": [name], "tags": tags, "public": False}, 202)

    async def upload_link(self, exchange: Exchange) -> Response:
        build = next((each for each in self._own(exchange) if each.status == "waiting"), None)
        if not build or not FILES_HASH.fullmatch(name := exchange.path["hash"]):
            raise Refusal(404, "No build of that template is waiting for such files. Begin one.")
        if len(build.archives) >= _MOST_ARCHIVES:
            raise Refusal(429, f"A build takes {_MOST_ARCHIVES} uploads at most. Copy whole directories.")
        # A proxy that ends TLS says so. A client that forges this misleads only itself.
        scheme = exchange.headers.get("x-forwarded-proto", exchange.request.scope["scheme"])
        url = f"{scheme}://{exchange.headers['host']}/templates/uploads/{build.id}/{name}?token={build.token}"
        return reply({"present": build.archives.setdefault(name, False), "url": url}, 201)

    async def upload(self, exchange: Exchange) -> Response:
        """The archive stays one, and only the builder unpacks it."""
        build, name = self._all.get(exchange.path["build"]), exchange.path["hash"]
        if not (build and is_same(exchange.query.get("token"), build.token) and name in build.archives):
            raise Refusal(401, "That is not the address of an upload. Ask for one again.")
        if build.status != "waiting":
            raise Refusal(409, "The build has begun or ended. Begin another.")
        most = self._service.policies[policies.BASE].policy.limits.disk
        with (
            exchange.request.app.share_of(build.caller.name),
            contextlib.ExitStack() as room,
            self._service.scratch_file() as draft,
        ):
            content = uploads.at_most(
                most, uploads.uncompressed(uploads.at_most(most, exchange.request.stream()))
            )
            with draft.open("wb") as file:
                async for piece in uploads.reserved(self._service, build.caller.name, content, room):
                    await asyncio.to_thread(file.write, piece)
            with draft.open("rb") as file:
                head = file.read(512)
            # The builder would also expand bzip2, xz and zstd, and to a size that nothing here has counted.
            if head[257:262] != b"ustar" or head.startswith(
                (uploads.GZIP_MAGIC, b"BZh", b"\xfd", b"\x28\xb5")
            ):
                raise Refusal(400, "Upload a tar archive that holds a file, plain or with gzip.")
            if build.status != "waiting":
                raise Refusal(409, "The build has begun or ended. Begin another.")
            draft.rename(build.folder / f"{name}.tar")
            build.cleanup.enter_context(room.pop_all())
        build.archives[name] = True
        return Response()

    async def start(self, exchange: Exchange) -> Response:
        build, request = self._find(exchange), await exchange.fields()
        if build.status != "waiting":
            raise Refusal(409, "The build has begun or ended already. Begin another.")
        try:
            plan = plan_of(self._service, self._templates, build.caller, build.limits, request)
            if missing := [name for name in plan.dockerfile.archives if not build.archives.get(name)]:
                raise Refusal(400, f"The files of a COPY were not uploaded: {missing[0]}.")
        except Exception as error:
            build.end("error", str(error))
            raise
        limits = plan.settings.policy.limits
        holding = Holding(1, limits.memory or math.inf, limits.disk)
        self._service.admit(build.caller.name, holding)  # it goes on waiting, since the SDKs try again
        self._service.also_held[build.id], build.status = (build.caller.name, holding), "building"
        tasks.start(self._build(build, plan))
        return Response(status_code=202)

    async def _build(self, build: Build, plan: Plan) -> None:
        service, templates, owner = self._service, self._templates, build.caller.name
        templates.unfinished.add(build.id)
        try:
            async with asyncio.timeout(_SECONDS_TO_BUILD):
                image = await _make_image(build, plan)
                size = await asyncio.to_thread(_size_of, image)
                fields: dict[str, Any] = {"id": build.id, "owner": owner, "name": build.name, "size": size}
                fields |= {"start": plan.start, "ready": plan.ready, "created": time.time()}
                built = Built(**fields, tags=[], arguments=plan.arguments | {"image": image})
                templates.hold(built)
                await self._try_out(build, built)
            await templates.tag(built, build.tags)
            build.end("ready")
        except Exception as error:
            output, late = getattr(error, "output", ""), f"It took over {_SECONDS_TO_BUILD} s."
            cause = late if isinstance(error, TimeoutError) else explained(error)[1]
            build.end("error", cause if output in cause else f"{cause}\n{output[-4000:]}")
        finally:
            templates.unfinished.remove(build.id)
            if build.id not in service.built_images:
                del service.also_held[build.id]
        decisions.log("built", owner=owner, name=build.name, status=build.status)
        with contextlib.suppress(SandboxError):
            await templates.sweep()

    async def _try_out(self, build: Build, built: Built) -> None:
        """A template that cannot start, or no longer fits its owner's ceilings, is not kept."""
        build.say("Starting it, and waiting until it is ready")
        entry = await self._service.create(build.caller, built.arguments, held=True)
        try:
            async with entry.use(stream=True) as sandbox:
                await sandboxes.start(entry, sandbox, built.start, built.ready)
        finally:
            await entry.destroy("its build ended")

    async def status(self, exchange: Exchange) -> Response:
        build, offset = self._find(exchange), exchange.number("logsOffset", 0)
        lines = build.lines[offset:][: exchange.number("limit", 0) or None]
        answer = {"templateID": exchange.path["id"], "buildID": build.id, "status": build.status}
        reason = {"reason": {"message": build.reason}} if build.reason else {}
        return reply({**answer, "logs": [], "logEntries": lines, **reason})

    async def alias(self, exchange: Exchange) -> Response:
        caller, reference = exchange.caller, exchange.path["name"]
        if self._templates.is_policy(caller, reference):
            return reply({"templateID": reference, "public": True})
        built = self._templates.find(caller, reference) or self._named(caller, reference)[0]
        return reply({"templateID": template_id(caller.name, built.name), "public": False})

    def _named(self, caller: Caller, name: str) -> list[Built]:
        if not (builds := self._templates.builds_of(caller, name)):
            raise Refusal(404, f"You have no template {name[:200]!r}.")
        return builds

    async def add_tags(self, exchange: Exchange) -> Response:
        caller, request = exchange.caller, await exchange.fields()
        if not (built := self._templates.find(caller, target := request.need("target"))):
            raise Refusal(404, f"You have no template {target[:200]!r}.")
        await self._templates.tag(built, tags := request.texts("tags"))
        return reply({"buildID": built.id, "tags": tags}, 201)

    async def remove_tags(self, exchange: Exchange) -> Response:
        caller, request = exchange.caller, await exchange.fields()
        await self._templates.untag(self._named(caller, request.need("name")), request.texts("tags"))
        return no_content()

    async def list_tags(self, exchange: Exchange) -> Response:
        builds = self._named(exchange.caller, exchange.path["id"])
        return reply(
            [
                {"tag": tag, "buildID": b.id, "createdAt": timestamp(b.created)}
                for b in builds
                for tag in b.tags
            ]
        )


async def _make_image(build: Build, plan: Plan) -> str:
    policy = plan.settings.policy
    return await build_async(
        build.folder,
        dockerfile=io.StringIO(str(plan.dockerfile)),
        contexts={BASE_IMAGE: plan.base_image},
        tag=f"localhost/e2b-template:{build.id}",  # so that a prune of unnamed images spares it
        backend=plan.settings.backend,
        network=policy.network,
        limits=policy.limits,
        cache=not plan.is_forced,
        on_progress=build.say,
    )


def _size_of(image: str) -> int:
    return next(listing.size for listing in inventory.list_images() if listing.digest == image)
