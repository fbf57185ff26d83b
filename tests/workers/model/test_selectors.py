import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.lab.sandbox.objects import node
from tests.workers.engine.scene import record
from workers.model import ModelError, Requirement, Selector, parse_selector
from workers.plugins import NodeInfo, NodeTable
from workers.state.matching import match_labels, rows_matching

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
keys, values = st.sampled_from("abc"), st.sampled_from(["", "1", "07", "-3", "x"])
labels = st.dictionaries(keys, values)


@pytest.mark.parametrize(
    ("operator", "listed", "accepted"),
    [
        ("In", ("5", ""), {"5", ""}),
        ("NotIn", ("5",), {None, "", "10", "x", "9" * 19}),
        ("Exists", (), {"", "5", "10", "x", "9" * 19}),
        ("DoesNotExist", (), {None}),
        ("Gt", ("5",), {"10"}),
        ("Lt", ("10",), {"5"}),
        ("Gt", ("x",), set()),
    ],
)
def test_operators(operator, listed, accepted):
    requirement = Requirement("k", operator, listed)
    assert set(filter(requirement.accepts, [None, "", "5", "10", "x", "9" * 19])) == accepted


def test_an_empty_selector_matches_everything_and_an_absent_one_nothing():
    assert parse_selector({}).matches({})
    assert not parse_selector(None).matches({"": ""})


expressions = st.fixed_dictionaries(
    {
        "key": keys,
        "operator": st.sampled_from(["In", "NotIn", "Exists", "DoesNotExist", "Gt", ""]),
        "values": st.lists(values, max_size=2),
    }
)


@seeded
@given(labels, st.lists(expressions, max_size=2), labels)
def test_a_selector_is_refused_or_means_what_it_says(equal, rules, subject):
    selector = {"matchLabels": equal, "matchExpressions": rules}
    needs_values = {"In": True, "NotIn": True, "Exists": False, "DoesNotExist": False}
    if any(needs_values.get(rule["operator"]) is not bool(rule["values"]) for rule in rules):
        with pytest.raises(ModelError, match="matchExpressions"):
            parse_selector(selector)
        return
    expected = equal.items() <= subject.items() and all(
        (subject.get(rule["key"]) in rule["values"] if rule["values"] else rule["key"] in subject)
        == (rule["operator"] in ("In", "Exists"))
        for rule in rules
    )
    assert parse_selector(selector).matches(subject) == expected


requirements = st.one_of(
    st.builds(Requirement, keys, st.sampled_from(["In", "NotIn", "Gt", "Lt"]), st.tuples(values)),
    st.builds(Requirement, keys, st.sampled_from(["Exists", "DoesNotExist"]), st.just(())),
)


@seeded
@given(st.lists(requirements, max_size=3), st.lists(labels, max_size=6))
def test_matching_a_table_agrees_with_matching_each_node(rules, fleet):
    selector = Selector.of({}, rules)
    nodes = [record(node(f"n{i}", labels=each)) for i, each in enumerate(fleet)]
    table = NodeTable.of(NodeInfo(each, row) for row, each in enumerate(nodes))
    expected = [row for row, each in enumerate(nodes) if selector.matches(each.labels)]
    assert match_labels(table, selector).nonzero()[0].tolist() == expected
    assert sorted(rows_matching(table, selector)) == expected
