"""A Prometheus histogram for the event loop.

Each bound pod is observed four times. The library's histogram takes two locks and walks its
buckets for each, which is a few percent of all that a pod costs the leader.
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class Series:
    """Only one thread may observe. Any may collect."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.counts = [0] * len(bounds)
        self.total = 0.0
        self._bounds = bounds

    def observe(self, amount: float) -> None:
        self.counts[bisect_left(self._bounds, amount)] += 1
        self.total += amount


class Histogram(Collector):
    def __init__(
        self, name: str, help: str, buckets: Sequence[float], labels: Sequence[str]
    ) -> None:
        self._name, self._help, self._labels = name, help, labels
        self._bounds = [*buckets, math.inf]
        self._series: dict[tuple[str, ...], Series] = {} if labels else {(): Series(self._bounds)}

    def labels(self, *values: str) -> Series:
        return self._series.get(values) or self._series.setdefault(values, Series(self._bounds))

    def observe(self, amount: float) -> None:
        """For a histogram without labels."""
        self._series[()].observe(amount)

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._help, labels=self._labels)
        bounds = [floatToGoString(bound) for bound in self._bounds]  # type: ignore[no-untyped-call]
        for values, series in list(self._series.items()):
            buckets = list(zip(bounds, itertools.accumulate(series.counts), strict=True))
            family.add_metric(values, buckets, series.total)
        yield family
