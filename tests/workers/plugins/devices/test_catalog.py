"""Sharing evaluations between devices, and searches between claims, changes no result."""

import random

import numpy as np
import pytest

from cluster.lab.sandbox.objects import node
from tests.support.devices import claim, device, device_class, offer, user, wanting
from tests.workers.engine.scene import Scene
from workers.cel import evaluation
from workers.cel.program import compile_selector
from workers.engine import Placed
from workers.model.devices import Attribute, Capacity, Properties
from workers.plugins.devices.catalog import Catalog, Miss
from workers.plugins.devices.index import Devices
from workers.plugins.dynamic_resources import searches
from workers.plugins.toolkit import overrun

TEXTS = ["a", "ab", "ba", "b", "é", "1.0.0", ""]
FORMS = [
    '$.x == "T"',
    '"T" != $.x',
    '$.x in ["T", "b"]',
    '$.x in ["T", 1]',
    '$.x.startsWith("T")',
    '$.x.endsWith("T")',
    '$.y.contains("T")',
    '"T".contains($.x)',
    '$.?x.orValue("a") == "T"',
    '$.?x.orValue($.y) == "T"',
    '$.?x == "T"',
    '$.x < "T"',
    "$.x == $.y",
    "$.x == 1",
    "has($.x)",
    '"T" in $.x',
    'cel.bind(x, $.x, x == "T" || size(x) == 1)',
    'cel.bind(x, $.y, x != "T")',
    'device.attributes["b.example"].x == "T"',
    'device.capacity["a.example"].x == "T"',
    'device.driver == "a.example"',
    "size($) == 1",
]


def any_device(dice):
    values = [*(("string", text) for text in TEXTS), ("int", 1), ("version", "1.0.0")]
    chances = {"a.example/x": 0.9, "a.example/y": 0.8, "b.example/x": 0.1}
    attributes = [
        Attribute(n, *dice.choice(values)) for n, p in chances.items() if dice.random() < p
    ]
    capacities = [Capacity("x", 1)] if dice.random() < 0.1 else []
    return Properties(dice.choice(["a.example", "b.example"]), (*attributes,), (*capacities,))


def any_selector(dice, form):
    other = dice.choice(["", "", f" && {dice.choice(FORMS)}", f" || {dice.choice(FORMS)}"])
    text = form.replace("T", dice.choice(TEXTS)) + other.replace("T", dice.choice(TEXTS))
    return text.replace("$", 'device.attributes["a.example"]')


def first_miss(selectors, device):
    verdicts = enumerate(compile_selector(selector).run(device) for selector in selectors)
    return next((Miss(i, verdict or "") for i, verdict in verdicts if verdict is not True), None)


@pytest.mark.parametrize("form", FORMS)
def test_each_device_gets_the_verdict_that_it_would_get_alone(form):
    dice, catalog = random.Random(form), Catalog()
    asked = [(any_selector(dice, form), any_selector(dice, dice.choice(FORMS))) for _ in range(4)]
    for _ in range(2):
        listed = [any_device(dice) for _ in range(40)]
        positions = catalog.add(listed, "n")
        for selectors in asked:
            expected = [first_miss(selectors, each) for each in listed]
            assert catalog.select(selectors, positions) == expected, selectors


def cards(number, count=4, **spec):
    listed = (device(f"d{i}", uuid=f"u{number}-{i}", index=i) for i in range(count))
    return offer(f"n{number}", *listed, **spec)


def cluster(nodes):
    machines = [node(f"n{number}") for number in range(nodes)]
    return Scene(device_class(), *machines, *map(cards, range(nodes)), tie_break="round-robin")


def ask(scene, name, *requests):
    scene.add(claim(name, *requests))
    decision = scene.one(user(name))
    if isinstance(decision, Placed):
        return decision.node, decision.feasible
    return decision.message


def calls_of(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or real(*args))
    return calls


@pytest.mark.parametrize("form", ['$.uuid != "T"', '$.uuid == "T"', '!$.uuid.endsWith("T")'])
def test_a_new_selector_costs_a_few_evaluations_and_searches(form, monkeypatch):
    scene = cluster(50)
    ask(scene, "first", wanting(form.replace("T", "u1-1")))
    evaluated = calls_of(monkeypatch, evaluation, "evaluate")
    searched = calls_of(monkeypatch, searches.Problem, "solve")
    _, feasible = ask(scene, "second", wanting(form.replace("T", "u7-2")))
    assert feasible == (1 if "==" in form else 50)
    assert len(evaluated) == 2
    assert len(searched) <= 4  # the two nodes named, the first pod's, and the winner again


def test_a_selector_that_might_take_long_is_not_run_on_a_node_without_free_devices(monkeypatch):
    scene = cluster(2)
    ask(scene, "warm", wanting("$.index == 9"))
    ask(scene, "all", wanting('$.uuid.startsWith("u0")', allocationMode="All"))
    evaluated = calls_of(monkeypatch, evaluation, "evaluate")
    assert ask(scene, "loop", wanting('["u1-3"].exists(u, size($.uuid) == size(u))')) == ("n1", 1)
    uuids = [each.attribute("gpu.example/uuid").value for _, each in evaluated]
    assert uuids == ["u1-0", "u1-1", "u1-2", "u1-3"]


def test_no_claim_pays_for_the_selectors_of_one_that_ran_out_of_time(monkeypatch):
    scene, real = cluster(3), evaluation.evaluate

    def evaluate(selector, properties):
        if "slow" in selector:
            raise overrun.Overrun("it took too long")
        return real(selector, properties)

    monkeypatch.setattr(evaluation, "evaluate", evaluate)
    assert "took too long" in ask(scene, "slow", wanting('$.uuid == "slow"'))
    assert ask(scene, "quick", wanting('$.uuid == "u1-1"')) == ("n1", 1)


def test_a_selector_of_many_comparisons_takes_few_passes_over_the_devices(monkeypatch):
    scene, passes = cluster(3), calls_of(monkeypatch, np, "fromiter")
    listed = " || ".join(f'$.uuid == "u2-{i}"' for i in range(100))
    assert ask(scene, "long", wanting(listed)) == ("n2", 1)
    assert 0 < len(passes) < 20


def test_slices_that_keep_changing_do_not_pile_up():
    scene = cluster(3)
    for generation in range(2, 30):
        scene.add(cards(0, generation=generation))
        assert "3 cannot allocate" in ask(scene, f"p{generation}", wanting('$.uuid == "none"'))
    assert len(scene.engine.state.cluster.index(Devices).pools().catalog.devices) <= 2 * 12
    assert ask(scene, "last", wanting('$.uuid == "u0-3"')) == ("n0", 1)


def test_searches_are_remembered_by_their_size(monkeypatch):
    monkeypatch.setattr("workers.plugins.devices.index._SEARCHES_BYTES", 30_000)
    scene = cluster(1)
    for n in range(10):
        ask(scene, f"p{n}", wanting(f'$.uuid == "{n}{"x" * 9000}"'))
    assert len(scene.engine.state.cluster.index(Devices).searches) == 3


def story(seed):
    """Claims of a few families arrive, while nodes, slices and the class change."""
    dice, scene, told = random.Random(seed), cluster(6), []

    def selector():
        uuid = f"u{dice.randrange(7)}-{dice.randrange(4)}"
        forms = ['$.uuid != "T"', '$.uuid == "T"', '$.uuid != "T" || $.absent', "$.index >= I"]
        return dice.choice(forms).replace("T", uuid).replace("I", uuid[-1])

    families = [
        lambda: [wanting(selector())],
        lambda: [wanting(selector(), allocationMode="All")],
        lambda: [wanting(selector(), count=2), [wanting(selector()), wanting(selector())]],
    ]
    changes = [
        lambda n: scene.add(cards(n, dice.randint(1, 5))),
        lambda n: scene.add(cards(6, dice.randint(1, 3), allNodes=True)),
        lambda n: scene.delete(node(f"n{n}")),
        lambda n: scene.add(node(f"n{n}")),
        lambda n: scene.add(device_class(selectors=wanting(f"$.index != {n}")["selectors"])),
    ]
    for step in range(40):
        requests = dice.choice(families)()
        told.append(ask(scene, f"p{step}", *requests))
        if dice.random() < 0.6:
            scene.delete(user(f"p{step}"))
        if dice.random() < 0.3:
            dice.choice(changes)(dice.randrange(6))
    return told


@pytest.mark.parametrize("seed", range(5))
def test_starting_from_another_claims_searches_changes_no_decision(seed, monkeypatch):
    searched = calls_of(monkeypatch, searches.Problem, "solve")
    shared, fewer = story(seed), len(searched)
    monkeypatch.setattr(searches, "_RELATIVES", 0)
    assert story(seed) == shared
    assert fewer < len(searched) - fewer
