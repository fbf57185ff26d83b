from cluster.kube.client import ApiError
from cluster.lab.sandbox.objects import pod
from cluster.leader.binding.evictor import _failure
from tests.workers.engine.scene import record


def test_a_refused_eviction_names_its_victim_only_within_the_namespace(caplog):
    victim = record(pod("merger", namespace="legal"))
    error = ApiError(403, 'pods "merger" is forbidden')
    assert str(_failure(victim, "legal", error)) == f"preempting legal/merger: {error}"

    told = str(_failure(victim, "shop", error))
    assert ("403" in told, "merger" in told, "legal" in told) == (True, False, False)
    assert f"legal/merger: {error}" in caplog.text
