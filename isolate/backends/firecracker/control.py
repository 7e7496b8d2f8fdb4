"""Firecracker's API, through the `Api` client of firecracker-python and no other part of that package."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...errors import BackendUnavailableError

_ALIAS = "_isolate_firecracker_python"


class Refusal(Exception):
    """Firecracker turned a request down, or did not answer it."""


@functools.cache
def client_module() -> Any:
    """The package's `__init__` prints, edits `sys.path` and makes directories, so it is never run."""
    remedy = (
        "Install isolate with its `firecracker` extra. Or, to keep your versions of requests and docker: "
        "pip install lz4 requests-unixsocket && pip install --no-deps firecracker-python==0.0.5"
    )
    found = importlib.util.find_spec("firecracker")
    package = importlib.machinery.ModuleSpec(_ALIAS, None, is_package=True)
    package.submodule_search_locations = list((found and found.submodule_search_locations) or ())
    sys.modules[_ALIAS] = importlib.util.module_from_spec(package)
    try:
        return importlib.import_module(f"{_ALIAS}.api")
    except ImportError as error:
        missing = "firecracker-python" if error.name == f"{_ALIAS}.api" else error.name
        raise BackendUnavailableError(f"The firecracker backend needs {missing}.", remedy) from None


@contextmanager
def api(socket_path: str, timeout: float) -> Iterator[Any]:
    module = client_module()
    client = module.Api(socket_path)
    client.session.trust_env = False  # or it would try the caller's HTTP_PROXY
    # Its own adapter waits a minute whatever it is told, repeats requests, and connects anew for each path.
    adapter = module.UnixAdapter(timeout=timeout)
    adapter.get_connection = functools.partial(_one_pool, adapter.get_connection, client.endpoint)
    client.session.mount(module.DEFAULT_SCHEME, adapter)
    client.session.request = functools.partial(client.session.request, timeout=timeout)
    try:
        yield client
    except module.APIError as error:
        raise Refusal(str(error)) from None
    finally:
        client.close()


def _one_pool(get_connection: Any, endpoint: str, url: str, proxies: object = None) -> Any:
    return get_connection(endpoint)
