"""Eviction loops, and busy clusters that only look like one."""

from cluster.lab.audit.evictions import EvictionLoops
from cluster.lab.sandbox.objects import node, owned, pod
from tests.cluster.lab.audit.story import Story

ROUNDS = range(6)


def loops(story):
    found = EvictionLoops(story.history, story.profiles).by_controller.values()
    return [(each.subject, each.message.rpartition("/")[2]) for each in found]


def run(story, job, number):
    story.place(owned(pod(f"{job}-{number}"), "Job", job), "n")
    return f"{job}-{number}"


def nominate(story, name):
    story.change(name, status={"nominatedNodeName": "n"})


def test_replacements_that_keep_retaking_a_preemptors_room():
    story = Story(node("n"), pod("owner"))
    for number in ROUNDS:
        assert bool(loops(story)) == (number >= 4)
        victim = run(story, "borrower", number)
        nominate(story, "owner")
        story.evict(victim)
    assert loops(story) == [("Job default/borrower", "owner")]


def test_two_teams_that_evict_each_other_in_turn():
    story = Story(node("n"))
    running = run(story, "b", "first")
    for number in ROUNDS:
        for job in "ab":
            story.add(owned(pod(name := f"{job}-{number}"), "Job", job))
            nominate(story, name)
            story.evict(running)
            story.bind(running := name, "n")
    assert {job for job, _ in loops(story)} == {"Job default/a", "Job default/b"}


def test_each_newcomer_may_evict_the_same_job():
    story = Story(node("n"))
    for number in ROUNDS:
        victim = run(story, "spare", number)
        story.add(owned(pod(name := f"urgent-{number}"), "Job", "urgent"))
        nominate(story, name)
        story.evict(victim)
        story.bind(name, "n")
    assert loops(story) == []


def test_a_preemptor_whose_room_goes_to_newcomers_may_evict_again():
    story = Story(node("n"), pod("patient"))
    for number in ROUNDS:
        victim = run(story, "spare", number)
        nominate(story, "patient")
        story.evict(victim)
        story.place(pod(f"urgent-{number}"), "n")
    assert loops(story) == []


def test_one_plan_may_take_many_pods_of_one_job():
    story = Story(node("n"), pod("large"))
    victims = [run(story, "spare", number) for number in ROUNDS]
    nominate(story, "large")
    for number, victim in enumerate(victims):
        story.evict(victim)
        story.add(owned(pod(f"replacement-{number}"), "Job", "spare"))
    assert loops(story) == []
