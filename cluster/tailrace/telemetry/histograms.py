"""Histograms that can count one value many times over, as a step's tokens need.

Only the event loop writes to them, so unlike prometheus_client's they take no locks.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class Histogram:
    __slots__ = ("_edges", "counts", "total")

    def __init__(self, edges: Sequence[float]) -> None:
        self._edges = edges
        self.counts = [0] * (len(edges) + 1)
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self._edges, value)] += times
        self.total += value * times


class HistogramFamily(Collector):
    def __init__(
        self,
        name: str,
        description: str,
        edges: Sequence[float],
        labelnames: Sequence[str],
        registry: CollectorRegistry,
    ) -> None:
        self._name = name
        self._description = description
        self._edges = edges
        self._bounds = [*map(floatToGoString, edges), "+Inf"]
        self._labelnames = labelnames
        self._series: dict[tuple[str, ...], Histogram] = {}
        registry.register(self)

    def labels(self, **labels: object) -> Histogram:
        values = tuple(str(labels[name]) for name in self._labelnames)
        return self._series.setdefault(values, Histogram(self._edges))

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._description, labels=self._labelnames)
        for values, series in list(self._series.items()):
            buckets = list(zip(self._bounds, accumulate(series.counts), strict=True))
            family.add_metric(values, buckets, series.total)
        yield family
