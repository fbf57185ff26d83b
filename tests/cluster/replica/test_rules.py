"""The small pure decisions of a replica."""

import subprocess
import sys
import time
import uuid
from collections import Counter

import pytest
from msgspec.structs import replace

from cluster.kube.client import RateLimit
from cluster.lab.sandbox import objects
from cluster.leader.events import truncate
from cluster.leader.fanout.fan_out import mismatch
from cluster.leader.reporting.conditions import Wanted, status_patch
from cluster.observe.health import Health
from cluster.observe.pod_trace import trace_id
from workers import __version__
from workers.engine import default_config
from workers.model import parse
from workers.process import tasks
from workers.redis.members import WorkerEntry


def test_a_note_is_cut_by_bytes_between_characters():
    assert truncate("x" * 1024) == "x" * 1024
    assert truncate("x" * 1025) == "x" * 1020 + " ..."
    assert truncate("x" + "é" * 600) == "x" + "é" * 509 + " ..."


def test_the_rate_limit_allows_a_burst_then_spaces_requests():
    limit = RateLimit(qps=10, burst=3)
    assert [limit.delay(0) for _ in range(5)] == pytest.approx([0, 0, 0, 0.1, 0.2])
    assert [limit.delay(60) for _ in range(4)] == pytest.approx([0, 0, 0, 0.1])


@pytest.mark.parametrize(
    ("difference", "reason"),
    [
        ({}, ""),
        ({"configuration": default_config("berth").fingerprint}, ""),
        ({"configuration": "other"}, "its configuration differs from the leader's"),
        ({"version": "9.0"}, f"its version is 9.0, the leader's is {__version__}"),
        ({"task_format": 99}, "its task format is 99, the leader's is 4"),
    ],
)
def test_a_worker_must_match_the_leader(difference, reason):
    same = WorkerEntry(id="w", version=__version__, incarnation="i", task_format=tasks.TASK_FORMAT)
    assert mismatch(replace(same, **difference), default_config("berth")) == reason


def test_trace_ids_are_uniform_in_the_bits_that_sampling_reads():
    uids = (str(uuid.UUID(int=n, version=4)) for n in range(4000))
    quarters = Counter(int(trace_id(uid)[16:], 16) >> 62 for uid in uids)
    assert all(900 < quarters[quarter] < 1100 for quarter in range(4))


def waiting(message="full", nominated=""):
    obj = objects.pod("p")
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    condition |= {"message": message, "lastTransitionTime": "2030-01-01T00:00:00Z"}
    obj["status"] = {"conditions": [condition], "nominatedNodeName": nominated}
    return parse("Pod", obj)


def test_a_status_that_is_already_right_is_not_patched():
    assert status_patch(waiting(nominated="n"), Wanted("Unschedulable", "full"), "now") == {}


def test_a_new_message_keeps_the_transition_time():
    (condition,) = status_patch(waiting(), Wanted("SchedulerError", "oops"), "now")["conditions"]
    assert (condition["reason"], condition["message"]) == ("SchedulerError", "oops")
    assert condition["lastTransitionTime"] == "2030-01-01T00:00:00Z"


def test_a_nomination_is_cleared_without_touching_the_condition():
    patch = status_patch(waiting(nominated="n"), Wanted(nominated_node=""), "now")
    assert patch == {"nominatedNodeName": None}


@pytest.mark.parametrize(
    ("trouble", "alone", "with_a_fit_standby"),
    [
        ({}, None, None),
        ({"api_heard_at": -1000}, None, "the API server is not answering it"),
        ({"writing_since": -1000}, None, "it cannot write the Lease"),
        ({"ticked_at": -1000}, "its event loop has stalled", "its event loop has stalled"),
    ],
)
def test_api_trouble_costs_the_lock_only_if_another_replica_has_none(
    trouble, alone, with_a_fit_standby
):
    health = Health(100, synced=True, **{k: time.monotonic() + v for k, v in trouble.items()})
    assert health.unfit() == alone
    health.note_fit(["only-just-recovered"])
    assert health.unfit() == alone
    health.others_fit_since["steady"] = time.monotonic() - 1000
    assert health.unfit() == with_a_fit_standby


def test_a_replica_starts_without_loading_celery():
    code = "import sys, cluster.cli.run; print({'celery', 'kombu'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
