"""E2B's routes, and the requests that are answered ahead of the guard against browsers."""

from __future__ import annotations

from functools import partial

from starlette.datastructures import Headers, QueryParams
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ..core.service import Service
from . import code, commands, files, filesystem, lifecycle, policies, previews
from .access import OWN_PORTS, by_token, gone, named_in
from .builds import Builds
from .exchange import Endpoint, Exchange, Handler, no_content
from .fields import unsupported
from .sandboxes import is_paused
from .templates import Templates

_REST = ("sandboxes", "templates", "snapshots", "secrets", "volumes", "volumecontent", "teams", "v2", "v3")
_OTHERS = ("default-templates", "unstable", "events", "process.Process", "filesystem.Filesystem")
_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]


async def _health(exchange: Exchange) -> Response:
    if is_paused(entry := by_token(exchange)):
        raise gone(entry.id, "It is paused.")
    return no_content()


async def _not_served(exchange: Exchange) -> Response:
    request = exchange.request
    raise unsupported(f"{request.method} {request.scope['path'][:200]}", "isolate's manual lists what is.")


def routes(service: Service) -> list[BaseRoute]:
    policies.add_built_in(service)
    templates = Templates(service)
    builds, create = Builds(service, templates), partial(lifecycle.create, templates)
    handlers: dict[str, Handler] = {
        **{f"POST /process.Process/{name}": handler for name, handler in commands.METHODS.items()},
        **{f"POST /filesystem.Filesystem/{name}": handler for name, handler in filesystem.METHODS.items()},
        "GET /files": files.download,
        "POST /files": files.upload,
        "GET /health": _health,
        "POST /execute": code.execute,
        "GET /contexts": code.list_contexts,
        "POST /contexts": code.create_context,
        "POST /contexts/{id}/restart": code.restart_context,
        "DELETE /contexts/{id}": code.remove_context,
        "POST /sandboxes": create,
        "POST /v2/sandboxes": create,
        "GET /v2/sandboxes": lifecycle.list_sandboxes,
        "GET /sandboxes/metrics": _not_served,
        "GET /sandboxes/{id}": lifecycle.describe,
        "DELETE /sandboxes/{id}": lifecycle.kill,
        "POST /sandboxes/{id}/connect": lifecycle.connect,
        "POST /v2/sandboxes/{id}/connect": lifecycle.connect,
        "POST /sandboxes/{id}/timeout": lifecycle.change_timeout,
        "POST /sandboxes/{id}/pause": lifecycle.pause,
        "POST /sandboxes/{id}/fork": lifecycle.fork,
        "GET /sandboxes/{id}/metrics": lifecycle.metrics,
        "PUT /sandboxes/{id}/network": lifecycle.update_network,
        "POST /sandboxes/{id}/snapshots": partial(lifecycle.take_snapshot, templates),
        "GET /snapshots": lifecycle.list_snapshots,
        "POST /v3/templates": builds.begin,
        "GET /templates/aliases/{name}": builds.alias,
        "PUT /templates/uploads/{build}/{hash}": builds.upload,
        "POST /templates/tags": builds.add_tags,
        "DELETE /templates/tags": builds.remove_tags,
        "GET /templates/{id}/tags": builds.list_tags,
        "GET /templates/{id}/files/{hash}": builds.upload_link,
        "POST /v2/templates/{id}/builds/{build}": builds.start,
        "GET /templates/{id}/builds/{build}/status": builds.status,
        "DELETE /templates/{id}": partial(lifecycle.delete_template, templates),
    }
    found: list[BaseRoute] = []
    for line, handler in handlers.items():
        method, path = line.split()
        found.append(Route(path, Endpoint(service, handler), methods=[method]))
    rest = Endpoint(service, _not_served)
    return found + [Route(f"/{top}{{rest:path}}", rest, methods=_METHODS) for top in (*_REST, *_OTHERS)]


def outermost(service: Service, inner: ASGIApp) -> ASGIApp:
    """Previews and signed downloads are for browsers. Neither can reach another route."""
    download = Endpoint(service, files.download)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        port, id = named_in(Headers(scope=scope).get("host", "")) or (None, "")
        if port is not None and port not in OWN_PORTS:
            await previews.serve(service, port, id, scope, receive, send)
        elif _is_signed_download(scope):
            await download(scope, receive, send)
        else:
            await inner(scope, receive, send)

    return app


def _is_signed_download(scope: Scope) -> bool:
    is_download = scope["path"] == "/files" and scope.get("method") == "GET"
    return is_download and "signature" in QueryParams(scope["query_string"])
