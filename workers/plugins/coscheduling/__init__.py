"""Coscheduling: the pods of a PodGroup are placed all together or not at all. See docs/gangs.md."""

from workers.model.gangs import GANG_KINDS
from workers.plugins import Plugin
from workers.plugins.coscheduling.gang import CoschedulingArgs
from workers.plugins.coscheduling.index import Gangs
from workers.plugins.coscheduling.placing import Minimums
from workers.plugins.coscheduling.rules import EnoughMembers, ReportPhase, WholeGangs
from workers.plugins.coscheduling.starvation import Starvation

PLUGIN = Plugin(
    "Coscheduling",
    args=CoschedulingArgs,
    pre_enqueue=EnoughMembers,
    group=Minimums,
    keep_room=Starvation,
    victims=WholeGangs,
    status=ReportPhase,
    kinds=GANG_KINDS,
    indexes=(Gangs,),
)
