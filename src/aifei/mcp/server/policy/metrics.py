"""Prometheus metrics of calls, by name, upstream and outcome."""

import bisect
import functools
import itertools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

try:
    import prometheus_client
    from prometheus_client import core, multiprocess
    from prometheus_client.registry import Collector
    from prometheus_client.utils import floatToGoString
except ImportError:
    raise ImportError('metrics=True needs the extra "metrics". In a clone, run: pip install ".[metrics]"') from None

from ...protocol.types import ASKING_METHODS
from ..catalog.catalog import Catalog
from ..catalog.health import health_by_name
from ..core.errors import MissingScopes
from ..core.exchange import Named
from ..core.identity import Request
from ..core.observer import FinishedCall
from ..routes import Response

SCOPE = "aifei:metrics"

_LABELS = ("server", "method", "name", "upstream", "outcome")
_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 1, 5, 30, 120, math.inf)
_MOST_SERIES = 10_000
_IN_BUCKET, _SPENT = "aifei_calls_in_bucket", "aifei_seconds_spent"
_place_of = functools.partial(bisect.bisect_left, [1000.0 * bound for bound in _BUCKETS])  # Of so many milliseconds.


class _WithHistogram(Collector):
    """Shows the counters of calls and of their seconds as a histogram, and as `aifei_calls_total`.

    The library's own histogram takes one call at a time, and a counter takes many in one step.
    """

    def __init__(self, inner: Collector) -> None:
        self._inner = inner

    def collect(self) -> Iterator[core.Metric]:
        counts: defaultdict[tuple[str, ...], Counter[float]] = defaultdict(Counter)
        spent: defaultdict[tuple[str, ...], float] = defaultdict(float)
        for metric in self._inner.collect():
            if metric.name not in (_IN_BUCKET, _SPENT):
                yield metric
            for sample in metric.samples:
                labels = tuple(sample.labels.get(name, "") for name in _LABELS)
                if sample.name == f"{_IN_BUCKET}_total":
                    counts[labels][float(sample.labels["bucket"])] = int(sample.value)
                elif sample.name == f"{_SPENT}_total":
                    spent[labels] = sample.value
        seconds = core.HistogramMetricFamily("aifei_call_seconds", "How long calls took.", labels=_LABELS)
        calls = core.CounterMetricFamily("aifei_calls", "Calls and refusals.", labels=_LABELS)
        for labels, by_bound in counts.items():
            sums = itertools.accumulate(by_bound[bound] for bound in _BUCKETS)
            seconds.add_metric(labels, list(zip(map(floatToGoString, _BUCKETS), sums, strict=True)), spent[labels])
            calls.add_metric(labels, by_bound.total())
        yield from (seconds, calls)


class _Series:
    """The counters of the calls that have the same labels."""

    def __init__(self, in_bucket: prometheus_client.Counter, spent: prometheus_client.Counter, *labels: str) -> None:
        self._in_bucket = functools.cache(lambda place: in_bucket.labels(*labels, _BUCKETS[place]))
        self._spent = spent.labels(*labels)

    def add(self, milliseconds: list[float]) -> None:
        for place, count in Counter(map(_place_of, milliseconds)).items():
            self._in_bucket(place).inc(count)
        self._spent.inc(sum(milliseconds) / 1000)


class _UpstreamGauges(Collector):
    """Tells, when the metrics are read, each upstream's health and what the lock holds back, on this worker."""

    def __init__(self, server_name: str, catalog: Catalog) -> None:
        self._server_name, self._catalog = server_name, catalog

    def collect(self) -> Iterator[core.Metric]:
        about = "Tools and prompts that the lock holds back."
        gauge = core.GaugeMetricFamily("aifei_held_back_tools", about, labels=("server", "upstream"))
        counts = Counter(held.upstream for held in self._catalog.held_back())
        for upstream in sorted({*self._catalog.lock.upstreams, *counts}) if self._catalog.lock else ():
            gauge.add_metric((self._server_name, upstream), counts[upstream])
        yield gauge
        up = core.GaugeMetricFamily("aifei_upstream_up", "Whether an upstream answers.", labels=("server", "upstream"))
        sources = self._catalog.all_sources
        for name, health in health_by_name((it.upstream, it.health) for it in sources).items():
            up.add_metric((self._server_name, name), health.is_up)
        yield up


class Metrics:
    """Counts and times the calls of one server.

    Every label comes from the server's own tables, never from a request or from one user's own lists. If
    `PROMETHEUS_MULTIPROC_DIR` is set, the library adds up all workers through the files in that folder.
    """

    def __init__(self, server_name: str, catalog: Catalog) -> None:
        self._server_name, self._gauges = server_name, _UpstreamGauges(server_name, catalog)
        self._registry = registry = prometheus_client.CollectorRegistry()
        self._in_bucket = prometheus_client.Counter(_IN_BUCKET, "Calls.", (*_LABELS, "bucket"), registry=registry)
        self._spent = prometheus_client.Counter(_SPENT, "Their seconds.", _LABELS, registry=registry)
        self._http_refusals = prometheus_client.Counter(
            "aifei_http_refusals", "Requests that were refused by status.", ("server", "status"), registry=registry
        )
        self._series: dict[tuple[str, str, str, str], _Series] = {}

    def record(self, calls: Sequence[FinishedCall]) -> None:
        """Count these requests."""
        alike: defaultdict[tuple[str, Named | None, str], list[float]] = defaultdict(list)
        for call in calls:
            line = call.line
            alike[line.method, call.entry, line.outcome].append(line.ms)
        for kind, milliseconds in alike.items():
            self._series_of(*kind).add(milliseconds)

    def _series_of(self, method: str, entry: Named | None, outcome: str) -> _Series:
        method = method if method in ASKING_METHODS else "other"
        name, upstream = ("" if entry.is_personal else entry.name, entry.upstream or "") if entry else ("", "")
        labels = method, name, upstream, outcome
        if (
            labels not in self._series and len(self._series) >= _MOST_SERIES
        ):  # An upstream may invent names without end.
            labels = method, "", upstream, outcome
        if labels not in self._series:
            self._series[labels] = _Series(self._in_bucket, self._spent, self._server_name, *labels)
        return self._series[labels]

    def record_http(self, request: Request, status: int, reason: str) -> None:
        """Count an HTTP request that was refused before its message was read."""
        self._http_refusals.labels(self._server_name, status).inc()

    def page(self, request: Request) -> Response:
        """Return the metrics in Prometheus' text format. Raises `MissingScopes` for a user who lacks `SCOPE`."""
        if request.user and SCOPE not in request.user.scopes:  # The labels name tools that are hidden from them.
            raise MissingScopes([SCOPE])
        registry = self._registry
        if os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
            multiprocess.MultiProcessCollector(registry := prometheus_client.CollectorRegistry())  # type: ignore[no-untyped-call]
        text = prometheus_client.generate_latest(_WithHistogram(registry))
        text += prometheus_client.generate_latest(self._gauges)
        return Response(text, content_type=prometheus_client.CONTENT_TYPE_LATEST)
