"""An API server that restarts or loses the Lease, and a network that delays or drops requests."""

import json
import time

from cluster.lab.chaos import teams
from cluster.lab.chaos.churn import contested_pod
from cluster.lab.chaos.rig import DURATION, Rig
from cluster.lab.sandbox import roles

_READING_ROLES = 3  # seconds, as a server with a thousand ClusterRoles may take


def restart_apiserver(rig: Rig) -> None:
    """SIGKILL the API server. It starts again, and for some seconds forbids replicas everything."""

    def forbidden() -> int:
        return sum(routes.api.forbidden for routes in rig.routes.values())

    sandbox, before = rig.sandbox, forbidden()
    teams.hold_back(rig.api)
    try:
        with rig.inject():
            # A sandbox has so few roles to read that the refusals would be over in a moment.
            roles.withdraw(rig.api)
            sandbox.control_plane.apiserver.restart()
        sandbox.control_plane.wait_ready()
        time.sleep(_READING_ROLES)
    finally:
        sandbox.control_plane.wait_ready()
        roles.install(rig.api, sandbox.scheduler_name)
    rig.last.evidence["requests forbidden"] = forbidden() - before


def cut_apiserver(rig: Rig) -> None:
    """Cut the leader off from the API server. What it sent arrives after the takeover."""
    with rig.inject() as leader:
        link = rig.routes[leader].api.link
        link.close()
    rig.wait_takeover()
    link.open()


def delete_lease(rig: Rig) -> None:
    """Delete the Lease, and the commit log with it."""
    with rig.inject():
        rig.delete_lease()
    rig.wait_takeover()


def future_watermark(rig: Rig) -> None:
    """Kill the leader and leave a watermark that no watch will reach, as an etcd restore can."""
    with rig.inject() as leader:
        leader.freeze()
        rig.wait(lambda: _raise_watermark(rig), "the Lease to be rewritten")
        leader.kill()
    rig.wait_takeover()
    leader.restart()


def _raise_watermark(rig: Rig) -> object:
    lease = rig.api.get("Lease", rig.sandbox.scheduler_name, "kube-system")
    annotations = lease["metadata"]["annotations"]
    log = json.loads(annotations["berth/commit-log"])
    annotations["berth/commit-log"] = json.dumps(log | {"watermark": log["watermark"] + 10**9})
    return rig.api.replace(lease)


def delay_watch(rig: Rig) -> None:
    """Stall the standbys' pod watches while the leader binds, then kill the leader."""
    leader = rig.leader()
    gates = [routes.api.pod_watch for replica, routes in rig.routes.items() if replica != leader]
    for gate in gates:
        gate.close()
    time.sleep(DURATION / 2)
    with rig.inject() as leader:
        leader.kill()
    # A successor may wait for its watch or list again. It must not go on with what it has.
    time.sleep(DURATION * rig.random.choice((0.5, 1.5)))
    for gate in gates:
        gate.open()
    rig.wait_takeover()
    leader.restart()


def hold_binds(rig: Rig) -> None:
    """Hold a dead leader's binds until its successor has given their room to another pod."""
    late = contested_pod(rig.unique("late"))
    rival = contested_pod(rig.unique("rival"), priority_class="first")
    names = [pod["metadata"]["name"] for pod in (late, rival)]
    with rig.inject(late, hold=True) as leader:
        leader.freeze()
        rig.api.create(rival)
        leader.kill()
    rig.wait_takeover()
    rig.wait(lambda: any(name in rig.pods.bound for name in names), "the room to be given")
    route = rig.routes[leader].api
    before = route.bind_statuses.copy()
    route.binds.open()
    rig.wait(lambda: not route.in_flight, "the late binds to be answered")
    for status, count in (route.bind_statuses - before).items():
        rig.last.evidence[f"late binds answered {status}"] = count
    leader.restart()
    for name in names:
        rig.api.delete("Pod", name)


def lose_replies(rig: Rig) -> None:
    """Let binds through, and break their connections before the answer."""
    with rig.inject() as leader:
        route = rig.routes[leader].api
        before = route.lost_replies
        route.loses_replies = True
    time.sleep(DURATION)
    route.loses_replies = False
    rig.last.evidence["replies lost"] = route.lost_replies - before


def answer_429(rig: Rig) -> None:
    """Answer half of the leader's requests with 429 and Retry-After."""
    _refuse(rig, 429)


def answer_500(rig: Rig) -> None:
    """Answer half of the leader's requests with 500."""
    _refuse(rig, 500)


def _refuse(rig: Rig, status: int) -> None:
    with rig.inject() as leader:
        route = rig.routes[leader].api
        before = route.refused
        route.refusal = status
    time.sleep(DURATION)
    rig.wait(lambda: route.refused > before, "a request to refuse")
    route.refusal = None
    rig.last.evidence["requests refused"] = route.refused - before
