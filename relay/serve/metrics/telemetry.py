"""All use of OpenTelemetry. It is slow to import and it blocks, so it runs only in threads."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import CallbackOptions, Histogram, Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from prometheus_client import CollectorRegistry, generate_latest

from relay import __version__
from relay.serve.metrics.catalog import METRICS
from relay.state.meters import Sample, Values


class Telemetry:
    """One node's provider. Nothing is global, since several nodes may share a process."""

    def __init__(self, node_name: str, *, otlp: bool) -> None:
        """Raises if an OTEL_ variable makes no sense."""
        self._values: Values = {}
        self._histograms: dict[str, Histogram] = {}
        self._registry = CollectorRegistry()
        readers: list[MetricReader] = [
            PrometheusMetricReader(
                # /metrics is open to all, and the resource holds whatever the environment says.
                disable_target_info=True,
                scope_info_enabled=False,
                registry=self._registry,
            )
        ]
        if otlp:
            from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter

            readers.append(PeriodicExportingMetricReader(OTLPMetricExporter()))
        ours = {
            "service.name": "relay",
            "service.version": __version__,
            "service.instance.id": node_name,
        }
        resource = Resource.create(ours).merge(OTELResourceDetector().detect())
        self._provider = MeterProvider(readers, resource, shutdown_on_exit=False)

        meter = self._provider.get_meter("relay", __version__)
        observed: dict[str, Callable[..., object]] = {
            "counter": meter.create_observable_counter,
            "gauge": meter.create_observable_gauge,
            "level": meter.create_observable_up_down_counter,
        }
        for name, metric in METRICS.items():
            public_name, meaning = metric.public_name or f"relay.{name}", metric.description
            if metric.kind == "histogram":
                self._histograms[name] = meter.create_histogram(
                    public_name,
                    metric.unit,
                    meaning,
                    explicit_bucket_boundaries_advisory=metric.buckets,
                )
            else:
                callbacks = [partial(self._observe, name)]
                observed[metric.kind](public_name, callbacks, metric.unit, meaning)

    def update(self, values: Values, samples: Iterable[Sample]) -> None:
        self._values = values
        for name, labels, value in samples:
            if histogram := self._histograms.get(name):
                histogram.record(value, dict(labels))

    def prometheus_text(self) -> bytes:
        return generate_latest(self._registry)

    def close(self) -> None:
        """Export one last time."""
        self._provider.shutdown()

    def _observe(self, name: str, options: CallbackOptions) -> Iterator[Observation]:
        for (its_name, labels), value in self._values.items():
            if its_name == name:
                yield Observation(value, dict(labels))
