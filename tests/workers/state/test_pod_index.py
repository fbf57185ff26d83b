"""The indexes give what a look at every pod would, whatever they keep or drop meanwhile."""

import random
from collections import Counter

import pytest

from cluster.lab.sandbox.objects import fleet, namespace, pod
from tests.workers.engine.scene import record, terminating
from tests.workers.sizes import avoiding, merged, names, rule, selector
from workers.state.cluster import Cluster
from workers.state.pod_index import PodSelection
from workers.state.term_index import Effect

KEYS, VALUES, NAMESPACES = "abc", names(12, "v"), names(12, "ns")


def some_labels(dice):
    return {key: dice.choice(VALUES[:4]) for key in KEYS if dice.random() < 0.7}


def some_selector(dice):
    rules = []
    for _ in range(dice.randrange(3)):
        operator = dice.choice(["In", "NotIn", "Exists", "DoesNotExist"])
        values = dice.sample(VALUES, dice.choice([1, 3, 11])) if operator.endswith("In") else []
        rules.append(rule(dice.choice(KEYS), operator, *values))
    return selector(*rules)


def some_term(dice):
    return {
        "labelSelector": some_selector(dice) if dice.random() < 0.95 else None,
        "namespaces": dice.sample(NAMESPACES, dice.choice([1, 2, 11])),
        "namespaceSelector": some_selector(dice) if dice.random() < 0.4 else None,
    }


def selects(cluster, pods, other):
    """Written without the index's short cuts."""

    def matches(rules, labels):
        return all(
            (labels.get(r.key) in r.values) == (r.operator == "In")
            if r.operator.endswith("In")
            else (r.key in labels) == (r.operator == "Exists")
            for r in rules.requirements
        )

    wanted = pods.namespace_selector
    covered = wanted and matches(wanted, cluster.namespace_labels(other.namespace))
    return (other.namespace in pods.namespaces or covered) and matches(pods.labels, other.labels)


@pytest.mark.parametrize("seed", range(3))
def test_counts_and_terms_follow_pods_nodes_and_namespaces(seed, monkeypatch):
    monkeypatch.setattr("workers.state.term_index._MANY", 8)
    dice, cluster, placed = random.Random(seed), Cluster(), []
    nodes = [obj["metadata"]["name"] for obj in fleet(60)]
    terms = [some_term(dice) for _ in range(400)]
    selectors = [record(merged(pod("p"), avoiding(t))).spec.affinity_terms[0].pods for t in terms]
    regulars = [
        record(pod("r", namespace=name, labels=some_labels(dice))) for name in NAMESPACES[:3]
    ]
    found = Counter()
    for step in range(700):
        if dice.random() < 0.01:
            changed = record(namespace(dice.choice(NAMESPACES), some_labels(dice)))
            cluster.store("Namespace", changed.key, changed)
        obj = pod(f"p{step}", namespace=dice.choice(NAMESPACES[:5]), labels=some_labels(dice))
        obj = merged(obj, avoiding(dice.choice(terms[: dice.choice([2, 400])])))
        subject = record(terminating(obj) if dice.random() < 0.2 else obj)
        placed.append(cluster.place(subject, dice.choice(nodes[: 1 + step // 10])))
        if len(placed) > 60:
            cluster.unplace(placed.pop(dice.randrange(len(placed))))
        rows = len(cluster.table.infos)

        chosen = dice.sample(selectors[: dice.choice([8, 400])], dice.choice([1, 1, 2]))
        selection = PodSelection(tuple(chosen), with_terminating=dice.random() < 0.5)
        expected = Counter(
            p.row
            for p in placed
            if all(selects(cluster, pods, p.pod) for pods in chosen)
            and (selection.with_terminating or not p.pod.terminating)
        )
        assert cluster.pods.count(selection).tolist() == [expected[row] for row in range(rows)]
        found["pods"] += expected.total()

        subject = dice.choice([subject, *regulars])
        expected = Counter(
            (Effect.of(term), p.row)
            for p in placed
            for term in p.pod.spec.affinity_terms
            if selects(cluster, term.pods, subject)
        )
        got = Counter()
        for each in cluster.pods.terms.selecting(subject.namespace, subject.labels):
            array = each.as_array(rows)
            for row, count in each.by_row.items() if array is None else enumerate(array):
                got[each.effect, row] += count
        assert got == expected
        found["terms"] += len(expected)
    assert min(found.values()) > 1000
