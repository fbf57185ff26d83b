"""The release neither renews the Lease nor leads without Redis."""

from cluster.lab.sandbox import objects
from cluster.lab.sandbox.waiting import wait_until


def test_each_takes_over_from_the_other_as_redis_goes_and_returns(sandbox, released, current):
    def start(id, version):
        return sandbox.start_replica(id, command=version.berth, env=version.env).wait_ready()

    def binder_of(name):
        sandbox.api.create(objects.pod(name, cpu=None))
        sandbox.wait_bound(name)
        return sandbox.commit_log()["holder"]

    sandbox.api.create(objects.node("n"))
    old = start("old", released)
    assert binder_of("first") == "old"
    new = start("new", current)

    sandbox.redis_servers.master.kill()
    try:
        wait_until(lambda: "No longer leading" in old.log(), "the release to give up")
        assert binder_of("without-redis") == "new"
        new.freeze()
    finally:
        sandbox.restart_redis()
    assert binder_of("rolled-back") == "old"
    new.thaw()
    wait_until(lambda: "No longer leading" in new.log(), "the working tree to yield")
    assert sandbox.wait_leader() is old
    assert "Traceback" not in old.log() + new.log()
