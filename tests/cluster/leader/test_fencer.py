"""What the fencer makes of a 403. An account without roles meets a starting API server."""

from types import SimpleNamespace

from cluster.coordination.commit_log import Intent
from cluster.kube.writes import Writer
from cluster.lab.sandbox import objects
from cluster.leader.binding.fencer import Fence, PodFencer
from cluster.leader.scope import Scope
from tests.cluster.kube.test_forbidden import Account
from workers.runtime.outage import Outage


def test_a_refusal_is_the_pods_only_if_the_server_serves_the_nodes(sandbox, caplog):
    account, metadata = Account(sandbox), sandbox.api.create(objects.pod("p"))["metadata"]
    intent = Intent("default", "p", metadata["uid"], int(metadata["resourceVersion"]), "n")
    events, outage = [], Outage("the API server")

    async def fence(client):
        services = SimpleNamespace(
            client=client,
            writer=Writer(client),
            api_outage=outage,
            cache=SimpleNamespace(unchanged=lambda intent: True, pod=lambda key: key),
            events=SimpleNamespace(failed=lambda pod, message: events.append(pod)),
        )
        fencer = PodFencer(services, Scope())
        return await fencer.fence(intent), fencer.count_unfenced()

    assert account.ask(fence) == (Fence.UNANSWERED, 0)
    assert outage.ongoing and not events and "Cannot fence" not in caplog.text
    account.may_read("nodes")
    assert account.ask(fence) == (Fence.REFUSED, 1)
    assert events == ["default/p"] and "Cannot fence default/p" in caplog.text
