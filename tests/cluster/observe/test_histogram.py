import prometheus_client
import pytest

from cluster.observe.histogram import Histogram
from cluster.observe.metrics import new_registry


@pytest.mark.parametrize("labels", [(), ("result",)])
def test_it_is_scraped_exactly_as_the_librarys_is(labels):
    buckets, registries = [0.001, 1, 4], [new_registry(), new_registry()]
    theirs = prometheus_client.Histogram(
        "h", "Help.", labels, registry=registries[0], buckets=buckets
    )
    registries[1].register(ours := Histogram("h", "Help.", buckets, labels))

    def scrapes():
        only = (
            registry.restricted_registry(["h_bucket", "h_count", "h_sum"])
            for registry in registries
        )
        return [prometheus_client.generate_latest(each) for each in only]

    for amount in (0, 0.001, 0.5, 1, 4.5, 1e9):
        for histogram in (theirs, ours):
            (histogram.labels(str(amount < 1)) if labels else histogram).observe(amount)
        expected, found = scrapes()
        assert b"h_bucket" in found and found == expected
