from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Counter

from cluster.lab.sandbox.queues import queue
from cluster.replica.queue_metrics import QueueMetrics
from tests.workers.engine.scene import Scene


def test_evictions_are_counted_from_zero_in_each_leaf_and_outside_the_tree():
    registry = CollectorRegistry()
    evictions = Counter("berth_evictions", "", ("cause", "queue"), registry=registry)
    engine = Scene(queue("vision")).engine
    engine.state.settle()
    metrics = SimpleNamespace(registry=registry, evictions=evictions)
    services = SimpleNamespace(metrics=metrics, cache=SimpleNamespace(engine=engine))
    QueueMetrics(services).refresh(leading=True)
    [family] = evictions.collect()
    assert {sample.labels["queue"] for sample in family.samples} == {"", "vision"}
