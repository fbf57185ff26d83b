"""For `berth explain`: which request, selector or constraint a node fails, and who holds what."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from msgspec import structs

from workers.model import Node
from workers.model.claims import DeviceClaim, Request, ResourceClaim
from workers.plugins import Obstacle
from workers.plugins.devices.index import Devices
from workers.plugins.devices.pools import Pool
from workers.plugins.dynamic_resources.allocator import AllocationError, OutOfSteps, is_skipped
from workers.plugins.dynamic_resources.candidates import Candidate, Refusal, candidates, untolerated
from workers.plugins.dynamic_resources.searches import Problem
from workers.plugins.toolkit import IMPOSSIBLE, overrun

_NAMED = 4
_UNLIKELY = 5.0
_IN_USE = (Refusal.HELD, Refusal.NO_CAPACITY, Refusal.NO_COUNTERS)


class Obstacles:
    """For a node on which the claims cannot be allocated."""

    def __init__(
        self, claims: Sequence[ResourceClaim], problem: Problem, node: Node, index: Devices
    ) -> None:
        self._claims, self._problem, self._index = claims, problem, index
        self._offers = index.pools().offers_for(node)

    def __iter__(self) -> Iterator[Obstacle]:
        found = [obstacle for claim in self._claims for obstacle in self._of_claim(claim)]
        if not found:
            names = _some([claim.key for claim in self._claims])
            detail = f"has devices for each of the claims {names}, but not for all at once"
            found = [Obstacle(detail, "ask for fewer devices")]
        return iter(found)

    def estimate(self) -> float:
        """Their distance, from each request taken alone and with no search."""
        overrun.check()
        requests = [each for claim in self._claims for each in claim.spec.requests]
        nearest = (min(_distance(one, self._members(one)) for one in each) for each in requests)
        return sum(nearest) or 1.0

    def _members(self, request: Request) -> list[Candidate]:
        """The node's devices of the request's class."""
        device_class = self._index.device_class(request.device_class)
        assert device_class
        return [
            candidate
            for candidate in candidates(request, self._offers, self._index)
            if not candidate.miss or candidate.miss.selector >= len(device_class.selectors)
        ]

    def _fits(self, spec: DeviceClaim) -> bool:
        try:
            problem = self._problem._replace(claims=(spec,))
            return problem.solve(self._offers, self._index) is not None
        except (AllocationError, OutOfSteps):
            return False

    def _of_claim(self, claim: ResourceClaim) -> list[Obstacle]:
        spec = claim.spec
        if self._fits(spec):
            return []
        if unmet := [each for each in spec.requests if not self._fits(DeviceClaim((each,)))]:
            nearest = ([self._of_request(claim, request) for request in each] for each in unmet)
            return [min(options, key=lambda option: option.distance) for options in nearest]
        if not self._fits(DeviceClaim(spec.requests)):
            detail = f"has devices for each request of claim {claim.key}, but not for all at once"
            return [Obstacle(detail, "ask for fewer devices")]
        alone = (structs.replace(spec, constraints=(rule,)) for rule in spec.constraints)
        failing = [one.constraints[0] for one in alone if not self._fits(one)] or spec.constraints
        named = " and ".join(
            f"{'distinctAttribute' if rule.distinct else 'matchAttribute'} {rule.attribute}"
            for rule in failing
        )
        detail = f"has no free devices for claim {claim.key} that meet {named}"
        return [Obstacle(detail, f"drop the constraint {named}")]

    def _of_request(self, claim: ResourceClaim, request: Request) -> Obstacle:
        device_class = self._index.device_class(request.device_class)
        assert device_class
        subject = f'request "{request.name}" of claim {claim.key}'
        members = self._members(request)
        if pools := self._pools_in_the_way(request, members):
            flaws = [f"pool {'/'.join(p.id)} {p.flaw or 'lacks some of its slices'}" for p in pools]
            return Obstacle(
                f"cannot serve {subject}, because {_some(flaws)}",
                f"have the driver {pools[0].id[0]} publish its ResourceSlices again",
            )
        if not members:
            return Obstacle(
                f"has no device of class {device_class.name} for {subject}",
                f"add devices of class {device_class.name}: no ResourceSlice offers any that fit",
                IMPOSSIBLE,
            )
        free = sum(not candidate.refusal for candidate in members)
        wanted = request.count or "all"
        detail = f"has {free} of its {len(members)} {device_class.name} devices for {subject}"
        causes = "; ".join(self._causes(request, members, len(device_class.selectors)))
        detail += f", which needs {wanted}" + (f" ({causes})" if causes else "")
        busy = [candidate for candidate in members if candidate.refusal in _IN_USE]
        if missing := _to_free(request, members):
            remedy = f"free {missing} of its {device_class.name} devices"
            return Obstacle(detail, remedy, _distance(request, members), self._holders(busy))
        if len(members) < (request.count or 0):
            return Obstacle(detail, f"lower the count of {subject}", _UNLIKELY)
        return Obstacle(detail, f"loosen {subject}", _UNLIKELY, self._holders(busy))

    def _pools_in_the_way(self, request: Request, members: list[Candidate]) -> list[Pool]:
        """Any unsound pool keeps `All` from knowing what all is."""
        if request.count is None:
            pools = [offer.pool for offer in self._offers if not offer.pool.is_sound]
        else:
            pools = [each.pool for each in members if is_skipped(each.pool, self._problem.minor)]
        return list(dict.fromkeys(pools))

    def _causes(self, request: Request, members: list[Candidate], in_class: int) -> list[str]:
        def cause(candidate: Candidate) -> str:
            if candidate.miss:
                position = candidate.miss.selector - in_class
                return f"not picked by selector #{position}, {request.selectors[position][:120]}"
            if candidate.refusal is Refusal.TAINTED:
                return f"tainted {_some(untolerated(request, candidate.device))}"
            assert candidate.refusal
            return _CAUSES[candidate.refusal]

        counts = Counter(cause(candidate) for candidate in members if candidate.refusal)
        causes = [f"{count} {what}" for what, count in counts.most_common(_NAMED)]
        incomplete = {"/".join(offer.pool.id) for offer in self._offers if not offer.pool.complete}
        return causes + [f"pool {pool} lacks some of its slices" for pool in sorted(incomplete)]

    def _holders(self, busy: list[Candidate]) -> str:
        devices = {candidate.device.id for candidate in busy}
        for pool in {c.pool for c in busy if c.refusal is Refusal.NO_COUNTERS}:
            devices.update(pool.draws)
        by_claim = defaultdict(list)
        for device in sorted(devices):
            for holder in self._index.holders.get(device, {}).values():
                by_claim[holder.claim].append(device[2])
        held = [f"{_some(names)} by {self._describe(key)}" for key, names in by_claim.items()]
        return f"Its devices are held: {_some(held, '; ')}" if held else ""

    def _describe(self, key: str) -> str:
        claim = self._index.claim(key)
        pods = [consumer.name for consumer in claim.reserved_for] if claim else []
        return f"claim {key} (pod {_some(pods)})" if pods else f"claim {key}"


def _to_free(request: Request, members: list[Candidate]) -> int | None:
    """How many devices in use would serve the request if they came free. None if too few would."""
    free = sum(not candidate.refusal for candidate in members)
    usable = free + sum(candidate.refusal in _IN_USE for candidate in members)
    wanted = request.count or usable
    return max(wanted - free, 0) if 0 < wanted <= usable else None


def _distance(request: Request, members: list[Candidate]) -> float:
    if not members:
        return IMPOSSIBLE
    missing = _to_free(request, members)
    return _UNLIKELY if missing is None else missing / (request.count or len(members))


_CAUSES = {
    Refusal.TOO_SMALL: "without the capacity that it asks for",
    Refusal.HELD: "held by other claims",
    Refusal.NO_CAPACITY: "with too little capacity left",
    Refusal.NO_COUNTERS: "overlapping partitions that are in use",
}


def _some(names: Sequence[str], separator: str = ", ") -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return separator.join(names[:_NAMED]) + more
