"""The connection to the API server, through the official client."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import aiohttp
from kubernetes.aio import client, config
from kubernetes.aio.client.exceptions import ApiException

from ...errors import BackendUnavailableError
from ..core.refusal import Refusal

T = TypeVar("T")

FAILURES = (ApiException, aiohttp.ClientError, OSError)
# A busy API server may queue a request for 15 s.
_SECONDS_FOR_A_CALL = 30
_CALLS_AT_ONCE = 32


class ApiUnavailable(Refusal):
    def __init__(self, error: Exception) -> None:
        if isinstance(error, ApiException) and error.status in (401, 403):
            cause = f"refuses this replica ({error.status}). Give its service account the chart's Role"
        else:
            cause = f"does not answer ({getattr(error, 'status', None) or type(error).__name__}). Try later"
        self.cause = f"The Kubernetes API server {cause}."
        super().__init__(
            503, f"{self.cause} Until then no name can be claimed. Running and unnamed sandboxes still work."
        )


class ControlPlane:
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self._calling = asyncio.Semaphore(_CALLS_AT_ONCE)

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        settings = client.Configuration()
        try:
            if path := os.environ.get("KUBECONFIG"):
                await config.load_kube_config(path, client_configuration=settings, persist_config=False)
            else:
                config.load_incluster_config(settings)
        except config.ConfigException as error:
            raise BackendUnavailableError(
                f"--replicas: cannot find the Kubernetes API server: {error}",
                "Run it in a pod that mounts its service account's token, as the chart does.",
            ) from None
        async with client.ApiClient(settings) as api:
            self.core, self.apps = client.CoreV1Api(api), client.AppsV1Api(api)
            self.coordination = client.CoordinationV1Api(api)
            yield

    async def call(self, method: Callable[..., Awaitable[T]], **arguments: Any) -> T | None:
        """None if the object does not exist, or another has made or changed it first."""
        try:
            async with self._calling, asyncio.timeout(_SECONDS_FOR_A_CALL):
                return await method(namespace=self.namespace, **arguments)
        except FAILURES as error:
            if isinstance(error, ApiException) and error.status in (404, 409):
                return None
            raise ApiUnavailable(error) from None
