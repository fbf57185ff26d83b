from cluster.explain.sharing import Sharing, sections
from workers.engine import Figures, Statement


def test_the_table_leaves_out_the_rows_that_say_nothing():
    def queue(name, parent, **figures):
        resources = {"cpu": Figures(**{"share": 0} | figures)}
        return Statement(kind="Queue", name=name, parent=parent, resources=resources)

    queues = [
        queue("root", "", share=8000),
        queue("idle", "root"),
        queue("idle-team", "idle"),
        queue("parent", "root"),
        queue("quiet", "parent"),
        queue("barred", "parent", limit=0),
        queue("busy", "root", used=1000),
        queue("last", "root"),
    ]
    sharing = Sharing(queues=queues, waiting=[], held=[], notes=[])
    table, rest, *_ = sections(sharing, every_unit=False)
    assert [row[0] for row in table.rows] == ["root", "  parent", "    barred", "  busy"]
    assert rest.lines == ["With no share, limit or use: idle, idle-team, quiet, last."]
