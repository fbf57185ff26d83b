"""Coscheduling: the pods of a PodGroup are placed all together or not at all. See docs/gangs.md."""

from workers.framework.plugin import Plugin
from workers.model.gangs import GANG_KINDS
from workers.plugins.coscheduling.gang import CoschedulingArgs
from workers.plugins.coscheduling.placing import Gangs
from workers.plugins.coscheduling.rules import EnoughMembers, ReportPhase, WholeGangs
from workers.state.gang_members import GangMembers

PLUGIN = Plugin(
    "Coscheduling",
    args=CoschedulingArgs,
    pre_enqueue=EnoughMembers,
    group=Gangs,
    victims=WholeGangs,
    status=ReportPhase,
    kinds=GANG_KINDS,
    indexes=(GangMembers,),
)
