"""Two teams whose gangs come and go, and together want more than their quotas allow."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from cluster.lab.chaos.pod_states import PodStates
from cluster.lab.sandbox import gangs, objects
from cluster.lab.sandbox.api import Api, ApiError, Object
from cluster.lab.sandbox.waiting import repeating

_TEAMS = ("team-a", "team-b")
_GANGS_EACH = 4
_MEMBERS, _CPU = 3, "250m"
_MIN, _MAX = {"cpu": "1500m"}, {"cpu": "2250m"}  # two gangs, and three
_TIMEOUT = 10  # seconds, so that a gang whose binds were lost is rolled back within a run
_TICK = 0.5


def installation() -> list[Object]:
    """The namespaces must be created first."""
    quotas = [gangs.elastic_quota(team, _MIN, _MAX) for team in _TEAMS]
    return [*map(objects.namespace, _TEAMS), *quotas]


def hold_back(api: Api) -> None:
    """Pods that fit anywhere, and that only a quota or a missing member keeps from being bound.

    The teams' own pods also wait for room, so they may stay unbound though both are forgotten.
    """
    name = "held-back"
    if api.find("Namespace", name):
        return
    api.create(objects.namespace(name))
    api.create(gangs.elastic_quota(name, max={"memory": "1Ki"}))
    api.create(gangs.pod_group("pair", 2, name))
    api.create(gangs.member("half-of-a-pair", "pair", None, namespace=name))
    api.create(objects.pod("over-its-quota", None, memory="2Ki", namespace=name))


@dataclass
class _Gang:
    team: str
    name: str
    created: bool = False
    was_whole: bool = False

    @property
    def members(self) -> list[str]:
        return [f"{self.name}-{number}" for number in range(_MEMBERS)]


class Teams:
    """Replaces one gang at each tick. A partly bound one is left alone, for the audit to find."""

    def __init__(self, api: Api, pods: PodStates) -> None:
        self.whole = 0
        """How many gangs were seen with all their members bound."""
        self._api = api
        self._pods = pods
        self._numbers = itertools.count()
        self._gangs = [self._new_gang(team) for _ in range(_GANGS_EACH) for team in _TEAMS]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        for obj in installation():
            self._api.create(obj)
        with repeating(self._tick, _TICK):
            yield

    def _new_gang(self, team: str) -> _Gang:
        return _Gang(team, f"gang-{next(self._numbers)}")

    def _tick(self) -> None:
        bound, pending = map(set, self._pods.snapshot())
        for gang in self._gangs:
            if not gang.was_whole and bound.issuperset(gang.members):
                gang.was_whole = True
                self.whole += 1

        def is_over(gang: _Gang) -> bool:
            lost_members = not pending.issuperset(gang.members)
            rolled_back = gang.created and lost_members and bound.isdisjoint(gang.members)
            return gang.was_whole or rolled_back

        # The API server is one of the victims. What fails is tried again at the next tick.
        with contextlib.suppress(ApiError, ConnectionError):
            if over := next(filter(is_over, self._gangs), None):
                self._delete(over)
                self._gangs.remove(over)
                self._gangs.append(self._new_gang(over.team))
            for gang in self._gangs:
                if not gang.created:
                    self._create(gang)

    def _create(self, gang: _Gang) -> None:
        """All at once, so that members may arrive before their group."""
        group = gangs.pod_group(gang.name, _MEMBERS, gang.team, scheduleTimeoutSeconds=_TIMEOUT)
        pods = [gangs.member(name, gang.name, _CPU, namespace=gang.team) for name in gang.members]
        self._api.create_missing([group, *pods])
        gang.created = True

    def _delete(self, gang: _Gang) -> None:
        self._api.delete(gangs.POD_GROUP, gang.name, gang.team)
        self._api.delete_all("Pod", gang.team, labelSelector=f"{gangs.GROUP_LABEL}={gang.name}")
