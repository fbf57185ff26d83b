"""Whom gangs and quotas evict, and that the evictions end. Nodes have 4 GPUs unless it says so.

Besides each test's own assertions, the world judges every step by all its rules.
"""

import json

import pytest

from cluster.lab.sandbox.objects import priority_class
from tests.world.objects import CRITICAL, RACK, amounts, gang, job, node, nodes, quota, thing
from tests.world.world import World
from workers.config import loads

HIGH = priority_class("high", 100)


def on(*numbers):
    return [f"n{number}" for number in numbers]


def jobs_hit(world):
    return sorted({name.partition("-")[0] for name in world.evicted})


# Loops


@pytest.mark.parametrize("failover", [False, True])
def test_reclaimed_room_is_kept_from_a_borrowers_replacements_of_higher_priority(failover):
    world = World(node("n0", gpu=8), quota("a", 8), quota("b", 0), quota("idle", 8))
    world.add(job("b/web", 8, priority=100, owner="ReplicaSet", on=on(*[0] * 8))).run()
    world.add(job("a/train", gpu=8)).run(1)
    if failover:
        world.fail_over()
    world.run(600)
    assert (world.running("train"), len(world.evicted)) == (["n0"], 8)


@pytest.mark.parametrize(("count", "gpus"), [(2, 4), (1, 2)], ids=["a node each", "one node"])
def test_a_gang_evicts_and_holds_at_its_groups_priority(count, gpus):
    world = World(HIGH, *nodes(count), job("quick", gpu=gpus, priority=50, grace=1))
    world.add(job("slow", gpu=gpus, priority=50, grace=30)).run()
    world.add(gang("train", 2, gpu=gpus, volcano=True, group_class="high")).run(600)
    assert (len(world.running("train")), world.evicted) == (2, ["quick-0", "slow-0"])


def test_a_gang_is_a_victim_at_its_groups_priority():
    world = World(HIGH, node("n0"), gang("train", 2, gpu=2, volcano=True, group_class="high")).run()
    assert world.add(job("web", priority=50)).run().evicted == []


def test_two_teams_do_not_evict_each_other_in_turn():
    """A team's large pod would displace its small one, borrow, and be reclaimed by the other's."""
    world = World(node("n0", gpu=8, cpu=4), quota("a", 4), quota("b", 4), quota("idle", 8))
    world.add(job("b/bigb", gpu=8, cpu=4, priority=100)).run()
    world.add(job("a/smalla", gpu=4, cpu=4)).run()
    world.add(job("a/biga", gpu=8, cpu=4, priority=100), job("b/smallb", gpu=4, cpu=4)).run(600)
    assert (world.evicted, world.running("smalla")) == (["bigb-0"], ["n0"])


# The right victims


@pytest.mark.parametrize("where", [0, 4], ids=["beside a member", "elsewhere"])
def test_a_lone_pod_goes_before_a_gang_though_it_has_run_longer(where):
    world = World(*(node(f"n{i}", gpu=(i < 4) + (i == where)) for i in range(5)))
    world.add(job("lone", on=on(where))).run().add(gang("train", 4)).run()
    assert world.add(job("urgent", priority=9)).run().evicted == ["lone-0"]


def test_reclaim_takes_a_lone_pod_before_a_gang():
    world = World(node("n0", gpu=5), quota("a", 5), quota("b", 0), job("b/lone")).run()
    world.add(gang("b/train", 4)).run()
    assert world.add(job("a/owner")).run().evicted == ["lone-0"]


def test_members_beyond_the_minimum_go_singly():
    world = World(node("n0"), gang("train", 4, minimum=2)).run()
    world.add(job("urgent", gpu=2, priority=9)).run()
    assert (len(world.evicted), len(world.running("train"))) == (2, 2)


def test_a_gang_of_eight_takes_eight_gpus_and_no_more():
    """Breaking the gang of 8 frees all that is needed, so the lone pods stay."""
    world = World(*nodes(3), gang("old", 8, priority=5, on=on(0, 0, 0, 1, 1, 1, 2, 2))).run()
    world.add(job("lone", 4, on=on(0, 1, 2, 2))).run()
    world.add(gang("new", 8, priority=9)).run()
    assert (len(world.running("new")), jobs_hit(world), len(world.evicted)) == (8, ["old"], 8)


def test_a_budget_is_counted_over_the_whole_plan():
    world = World(
        *nodes(3), job("db", 2, gpu=4, budget=1), job("web", gpu=4, priority=5, owner="")
    ).run()
    world.add(gang("train", 2, gpu=4, priority=9)).run(1)
    assert (jobs_hit(world), len(world.evicted)) == (["db", "web"], 2)


def test_a_budget_is_counted_over_preemptors_that_come_together():
    world = World(
        *nodes(6), job("db", 3, gpu=4, budget=1), job("web", 3, gpu=4, priority=5, owner="")
    ).run()
    world.add(job("urgent", 3, gpu=4, priority=9)).run(1)
    assert sorted(name.partition("-")[0] for name in world.evicted) == ["db", "web", "web"]


@pytest.mark.parametrize("cheap", [0, 1])
def test_the_rack_with_the_least_victims_is_taken(cheap):
    world = World(*(node(f"n{i}", rack=f"r{i // 2}") for i in range(4)))
    racks = on(0, 1), on(2, 3)
    world.add(job("low", 2, gpu=4, on=racks[cheap]))
    world.add(job("mid", 2, gpu=4, priority=5, on=racks[1 - cheap])).run()
    world.add(gang("train", 2, gpu=4, priority=9, required=RACK)).run()
    assert (world.running("train"), jobs_hit(world)) == (racks[cheap], ["low"])


def test_borrowing_plentiful_cpu_costs_no_guaranteed_gpu():
    world = World(node("n0", gpu=2, cpu=64), quota("c", amounts(cpu=40, gpu=0)))
    world.add(quota("a", amounts(cpu=8, gpu=1)), quota("b", amounts(cpu=1, gpu=1)))
    world.add(job("b/modest", cpu=8, on=on(0)), job("c/borrower", priority=50, on=on(0))).run()
    assert world.add(job("a/owner")).run().evicted == ["borrower-0"]


def test_a_borrower_of_high_priority_goes_if_only_it_makes_room():
    world = World(node("n0", gpu=1), node("n1"), quota("a", 4), quota("b", 1))
    world.add(job("b/small", on=on(0)), job("b/large", gpu=4, priority=50, on=on(1))).run()
    assert world.add(job("a/owner", gpu=4)).run().evicted == ["large-0"]


@pytest.mark.parametrize(("priority", "victims"), [(1000, []), (CRITICAL, ["owner-0"])])
def test_without_a_quota_only_a_critical_pod_evicts_a_guaranteed_one(priority, victims):
    world = World(node("n0"), quota("a", 4), job("a/owner", gpu=4)).run()
    assert world.add(job("outsider", priority=priority)).run().evicted == victims


# Failover


@pytest.mark.parametrize("deleted", [0, 1, 3, 4])
def test_a_successor_finishes_a_reclaim_and_evicts_no_others(deleted):
    world = World(*nodes(2), quota("a", 4), quota("b", 0), quota("idle", 4))
    world.add(job("b/web", 8, priority=100, grace=30)).run()
    world.fail_over(after_deletions=deleted)
    world.add(job("a/train", gpu=4)).run(1)
    world.fail_over()
    assert (len(world.run().evicted), len(world.running("train"))) == (4, 1)


def test_a_successor_evicts_the_rest_of_a_gang():
    world = World(*nodes(3, gpu=2), gang("old", 6, owner="")).run()
    world.fail_over(after_deletions=2)
    world.add(job("urgent", gpu=2, priority=9)).run()
    assert (world.running("old"), len(world.running("urgent"))) == ([], 1)


# What a tenant may ask for


def scoped_to(class_name):
    scope = {"scopeName": "PriorityClass", "operator": "In", "values": [class_name]}
    spec = {"hard": {"pods": "0"}, "scopeSelector": {"matchExpressions": [scope]}}
    return thing("ResourceQuota", "guard", "tenant", spec=spec)


@pytest.mark.parametrize(
    ("class_name", "guards"),
    [("system-node-critical", []), ("system-cluster-critical", []), ("high", [scoped_to("high")])],
)
def test_a_group_may_not_name_a_guarded_class_that_its_members_lack(class_name, guards):
    world = World(node("n0"), priority_class(class_name, 100 if guards else CRITICAL), *guards)
    world.add(job("kube-system/dns", gpu=4, priority=50)).run()
    world.add(gang("tenant/grab", 2, volcano=True, group_class=class_name)).run()
    reason, message = world.refusals["grab-0"]
    assert (world.evicted, reason, class_name in message) == ([], "SchedulerError", True)


def test_members_wait_for_the_class_that_their_group_names():
    world = World(node("n0"), gang("train", 2, volcano=True, group_class="high")).run(600)
    reason, message = world.refusals["train-0"]
    assert (world.running("train"), reason) == ([], "SchedulerError")
    assert message.endswith("its priority class high does not exist")
    assert world.add(HIGH).run(1).running("train") == ["n0", "n0"]


def test_a_groups_class_brings_its_preemption_policy():
    polite = priority_class("polite", 100, preemptionPolicy="Never")
    world = World(polite, node("n0"), job("web", gpu=4)).run()
    assert world.add(gang("train", 2, volcano=True, group_class="polite")).run().evicted == []


@pytest.mark.parametrize("preemptor", [job("a/owner", gpu=4), gang("a/owner", 2, gpu=2)])
@pytest.mark.parametrize("reclaims", [False, True])
def test_without_default_preemption_only_a_plugin_that_is_named_evicts(preemptor, reclaims):
    points = {"disabled": [{"name": "DefaultPreemption"}]}
    points["enabled"] = [{"name": "CapacityScheduling"}] * reclaims
    file = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "profiles": [{"schedulerName": "berth", "plugins": {"postFilter": points}}],
    }
    config = loads(json.dumps(file), "berth").config
    world = World(node("n0"), quota("a", 4), quota("b", 0), config=config)
    world.judge.must_evict = reclaims
    world.add(job("b/borrower", gpu=4)).run()
    assert world.add(preemptor).run().evicted == ["borrower-0"] * reclaims


# Found by seeded stories


def test_a_member_beyond_the_minimum_does_not_start_once_its_batch_has_evicted_the_gang():
    world = World(node("n0"), gang("old", 3, gpu=2, minimum=2)).run()
    world.add(node("n1", gpu=2), job("urgent", gpu=4, priority=9)).run()
    assert (world.running("urgent"), world.running("old")) == (["n0"], [])


def test_a_nominee_keeps_its_room_while_its_quota_counts_anothers_victim_twice():
    world = World(node("n0", gpu=2), node("n1", gpu=2, zone="z1"), quota("a", 4, 4))
    world.add(job("outsider", gpu=2, on=on(0), grace=10))
    world.add(job("a/slow", gpu=2, priority=5, on=on(1), grace=30, owner="")).run()
    world.add(job("a/first", gpu=2, priority=5)).run(1)
    world.add(job("a/urgent", gpu=2, priority=9, zone="z1")).run()
    assert (world.running("first"), world.running("urgent")) == (["n0"], ["n1"])


def test_of_two_nominees_in_a_quota_the_one_whose_victim_is_stranded_gives_way():
    world = World(node("n0", gpu=2), *nodes(2, "far", gpu=2, zone="z1"), quota("a", 4, 4))
    world.add(job("outsider", gpu=2, on=on(0), grace=10))
    world.add(job("a/slow", gpu=2, on=["far0"], grace=30, owner="")).run()
    world.add(job("a/first", gpu=2, priority=9, zone="z0")).run(1)
    world.add(job("a/second", gpu=2, priority=9, zone="z1")).run(20)
    world.kill_node("far0")
    assert (world.run().running("first"), world.running("second")) == (["n0"], [])


def test_a_gang_that_partly_fits_takes_the_place_of_its_teams_guaranteed_pods():
    world = World(node("n0", gpu=8), quota("a", 8), quota("idle", 8), job("a/low", 2, gpu=2)).run()
    assert len(world.add(gang("a/train", 4, gpu=2, priority=9)).run().running("train")) == 4


def test_an_elastic_gang_is_not_reclaimed_below_a_minimum_that_its_quota_covers():
    world = World(node("n0"), quota("a", 4), quota("b", 2), gang("b/train", 2, gpu=2, minimum=1))
    assert world.run().add(job("a/owner", gpu=4)).run().evicted == []


@pytest.mark.parametrize(
    ("things", "other"),
    [
        ([*nodes(4, gpu=8), quota("a", 10, 10)], job("a/other", 2)),
        ([*nodes(4, gpu=8), quota("a", 16, 16)], gang("a/other", 8, minimum=7)),
        ([node("n0", gpu=16)], gang("a/other", 8, minimum=7)),
    ],
    ids=["at max, beside lone pods", "at max, beside another", "on one node"],
)
def test_an_elastic_gang_loses_no_more_members_than_it_can_spare(things, other):
    world = World(*things, other).run().add(gang("a/train", 8, minimum=7)).run()
    world.add(job("a/urgent", gpu=2, priority=9)).run()
    assert (len(world.evicted), len(world.running("urgent"))) == (2, 1)


def test_min_resources_entitle_a_gang_to_no_reclaim_that_its_pods_could_not_make():
    cpu_quotas = quota("b", amounts(cpu=0)), quota("idle", amounts(cpu=64))
    world = World(node("n0", cpu=8), quota("a", 4), *cpu_quotas)
    world.add(job("b/web", 4, gpu=0, cpu=2, priority=100, owner="ReplicaSet")).run()
    world.add(gang("a/spark", 1, gpu=0, cpu=4, min_resources=amounts(4, 2)))
    assert world.run(600).evicted == []


def test_a_run_that_waited_behind_the_last_one_is_evicted_whole():
    cron = gang("cron", 4)
    world = World(node("n0"), cron).run(10).add(cron).run(10)
    world.finish(*(f"cron-{i}" for i in range(4)))
    assert len(world.run(10).running("cron")) == 4
    assert len(world.add(job("urgent", priority=9)).run().evicted) == 4
