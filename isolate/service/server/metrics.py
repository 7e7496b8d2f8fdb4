"""The service's figures, for Prometheus. They name no owner and no sandbox."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from ..core import decisions
from ..core.service import Service


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service
        self.responses: Counter[int] = Counter()
        self.in_flight = 0
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    def collect(self) -> Iterator[Metric]:
        service, held = self._service, self._service.holding()
        states = Counter({"running": 0, "paused": 0})
        states.update(entry.state for entry in service.every())
        ready = {name: len(pool.ready) for name, pool in service.pools.items()}
        for kind, name, meaning, label, counts in (
            (GaugeMetricFamily, "sandboxes", "Sandboxes held", "state", states),
            (GaugeMetricFamily, "pool_ready", "Sandboxes waiting in a pool", "policy", ready),
            (CounterMetricFamily, "decisions", "What the service has decided", "decision", decisions.counts),
            (CounterMetricFamily, "responses", "Responses begun", "status", self.responses),
        ):
            family = kind(f"isolate_{name}", meaning, labels=[label])
            for value, count in counts.items():
                family.add_metric([str(value)], count)
            yield family
        yield GaugeMetricFamily("isolate_memory_bytes", "Running sandboxes' limits.memory", held.memory)
        yield GaugeMetricFamily("isolate_disk_bytes", "Sandboxes' limits.disk, and snapshots", held.disk)
        yield GaugeMetricFamily("isolate_requests_in_flight", "Requests being answered", self.in_flight)
