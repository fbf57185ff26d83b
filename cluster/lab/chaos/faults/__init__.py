"""Every fault. Each is injected, waits for the effect that it is meant to have, and is undone.

A fault's docstring is its line in `berth chaos --list`.
"""

import time
from collections.abc import Callable

from cluster.lab.chaos.faults import (
    apiserver,
    claims,
    evictions,
    outages,
    processes,
    queues,
    redis,
    tenants,
)
from cluster.lab.chaos.rig import Rig

FAULTS: dict[str, Callable[[Rig], None]] = {
    fault.__name__.replace("_", "-"): fault
    for fault in (
        processes.kill_leader,
        processes.terminate_leader,
        processes.freeze_leader,
        processes.step_down,
        processes.rolling_restart,
        processes.kill_standby,
        processes.freeze_standby,
        processes.kill_worker,
        processes.kill_all_workers,
        processes.terminate_worker,
        processes.freeze_worker,
        processes.freeze_all_workers,
        redis.restart_redis,
        redis.flush_redis,
        redis.fail_over_redis,
        redis.switch_redis,
        redis.delete_lock,
        redis.two_leaders,
        redis.cut_redis,
        outages.kill_redis,
        outages.long_outage,
        outages.silence_redis,
        outages.flap_redis,
        outages.cut_standbys,
        outages.mend_one_side,
        outages.kill_redis_then_leader,
        outages.power_off_node,
        apiserver.restart_apiserver,
        apiserver.cut_apiserver,
        apiserver.delete_lease,
        apiserver.future_watermark,
        apiserver.delay_watch,
        apiserver.hold_binds,
        claims.hold_claims,
        apiserver.lose_replies,
        apiserver.answer_429,
        apiserver.answer_500,
        tenants.deep_objects,
        tenants.full_annotations,
        tenants.huge_running_pod,
        tenants.huge_pending_pods,
        tenants.many_odd_pods,
        tenants.slow_webhook,
        evictions.slow_gang,
        evictions.urgent_borrowers,
        evictions.urgent_at_limit,
        evictions.teams_in_turn,
        evictions.group_priority,
        evictions.gang_as_victim,
        evictions.gang_spared,
        evictions.cheapest_rack,
        evictions.budget_of_one,
        *queues.FAULTS,
    )
}


def run(rig: Rig, kind: str) -> None:
    """One fault, from a cluster that can fail over to one that binds pods again."""
    rig.fault = kind
    began = time.time()
    rig.check_members()
    # The Sentinels may have moved the master during an earlier fault, as after a slow restart.
    rig.redis_service.target = rig.sandbox.redis_servers.master_port()
    rig.wait_standby()
    FAULTS[kind](rig)
    rig.wait_binding()
    rig.last.ended = time.time()
    rig.last.seconds = rig.last.ended - began
