import random

from cluster.lab.sandbox.objects import node
from tests.workers.engine.scene import record
from workers.model import Requirement, Selector
from workers.state.matching import match_labels
from workers.state.table import ABSENT, NodeTable


def test_columns_follow_labels_that_come_and_go_and_forget_old_values():
    dice, table = random.Random(1), NodeTable()
    for step in range(1500):
        name, key = f"n{dice.randrange(8)}", f"key-{step // 10}"
        labels = {"serial": str(step), key: "x"}
        table.set_node(name, record(node(name, labels=labels)) if dice.random() < 0.9 else ABSENT)
        for requirement in (
            Requirement("serial", "Gt", (str(step - 5),)),
            Requirement(key, "Exists"),
            Requirement(f"key-{step // 10 + 1}", "NotIn", ("x",)),
        ):
            selector = Selector((requirement,))
            expected = [selector.matches(info.node.labels) for info in table.infos]
            assert match_labels(table, selector).tolist() == expected
        assert table.label("serial").size < 80
    assert not table.may_have("key-0")
