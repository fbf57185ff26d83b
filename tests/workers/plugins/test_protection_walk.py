"""The walk that is kept up to date, against the whole walk made afresh."""

import random

import pytest

from workers.plugins import Change
from workers.plugins.fair_share.accounts import Running
from workers.plugins.fair_share.amounts import Charge, Tally
from workers.plugins.fair_share.protection import Walk
from workers.plugins.fair_share.stand_ins import StandIns


def borrowers(running, share):
    protected, found = [], set()
    staying = [its for its in running.values() if not its.leaving]
    for its in sorted(staying, key=lambda each: (-each.priority, each.seniority, each.key)):
        total = Tally.of([*protected, its.charge])
        if all(total[name] <= most for name, most in share.items()):
            protected.append(its.charge)
        else:
            found.add(its.key)
    return found


@pytest.mark.parametrize("seed", range(20))
def test_it_finds_the_same_borrowers(seed):
    rng, running = random.Random(seed), {}
    walk = Walk(running, cluster=None)
    for _ in range(80):
        if (uid := str(rng.randrange(16))) in running:
            walk.count(uid, running.pop(uid), Change.REMOVE)
        else:
            claims = ((rng.choice("xy"), (("gpu", 2),)),) if rng.random() < 0.1 else ()
            charge = Charge((("cpu", rng.randint(1, 4)), ("gpu", rng.randint(1, 8))), claims)
            priority, leaving, since = rng.randrange(2), rng.random() < 0.1, rng.randrange(9)
            running[uid] = Running(charge, priority, leaving, since, since, True, 0, uid, None, 0)
            walk.count(uid, running[uid], Change.ADD)
        share = {"cpu": rng.randrange(30), "gpu": rng.randrange(40)}
        assert walk.borrowers(share).keys() == borrowers(running, share)


EXCHANGES = {
    "one": ("4444", "02", True),
    "both": ("4444", "01", True),
    "too many": ("4444", "012", False),
    "for smaller ones": ("4422", "0", True),
    "for a larger one": ("22224", "01", True),
    "for too little": ("4421", "0", False),
    "for one that would not fit": ("22224", "0", False),
    "less would be protected": ("44344", "03", False),
    "one that this batch has just placed": ("4444", "09", False),
}


@pytest.mark.parametrize(("sizes", "gone", "allowed"), EXCHANGES.values(), ids=EXCHANGES)
def test_which_pods_a_share_of_eight_may_lose(sizes, gone, allowed):
    running, share = {}, {"gpu": 8}
    walk = Walk(running, cluster=None)
    for since, size in enumerate(sizes):
        charge, uid = Charge((("gpu", int(size)),)), str(since)
        running[uid] = Running(charge, 0, False, since, since, True, 0, uid, None, 0)
        walk.count(uid, running[uid], Change.ADD)
    found = walk.borrowers(share)
    assert StandIns(walk, share, found, found).allow(frozenset(gone)) == allowed
