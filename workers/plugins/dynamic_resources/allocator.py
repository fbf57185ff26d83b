"""Finds devices on one node for all of a pod's unallocated claims, by bounded backtracking.

It finds the same first solution as kube-scheduler's, but tries each set of devices in one order
only, and gives up on a request as soon as too few devices are left for it, or its claim would have
too many.
"""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

from workers.model.claims import MAX_DEVICES, Constraint, DeviceClaim, Request
from workers.model.devices import Attribute, DeviceId
from workers.model.version import SELECTOR_ERROR_DETAILS, UNSOUND_POOLS_ARE_SKIPPED
from workers.plugins.devices.index import Devices
from workers.plugins.devices.pools import CounterId, Offer, Pool
from workers.plugins.dynamic_resources.candidates import Candidate, candidates, fits
from workers.plugins.toolkit import overrun

Ways = Generator[bool, None, None]
"""Yields each time that it has made another choice, which stands until it is resumed."""
_MISSING_KEY_HINT = ". Guard an optional field with has(), or read it with .? and orValue()"


class Choice(NamedTuple):
    claim: int
    """The claim's position among those to allocate."""
    request: Request
    candidate: Candidate


class AllocationError(Exception):
    """A claim or a class is at fault, so the pod's whole attempt fails."""

    def __init__(self, problem: str, claim: int | None = None) -> None:
        super().__init__(problem)
        self.claim = claim
        """None if the message already names a class."""


class OutOfSteps(Exception):
    pass


def too_many_devices(count: int) -> str:
    return f"number of requested devices {count} exceeds the claim limit of {MAX_DEVICES}"


def is_skipped(pool: Pool, minor: int) -> bool:
    return minor >= UNSOUND_POOLS_ARE_SKIPPED and not pool.is_sound


class Allocator:
    """For one search. Every class that the claims name must exist."""

    def __init__(
        self,
        claims: Sequence[DeviceClaim],
        offers: Sequence[Offer],
        index: Devices,
        steps: int,
        minor: int,
    ) -> None:
        self._claims, self._offers, self._index = claims, offers, index
        self._steps_left, self._minor = steps, minor
        self._requests = [(i, each) for i, claim in enumerate(claims) for each in claim.requests]
        self._candidates: dict[Request, list[Candidate] | None] = {}
        self._chosen: list[Choice] = []
        self._by_device: dict[DeviceId, list[Choice]] = {}
        self._drawn: Counter[CounterId] = Counter()

    def allocate(self) -> list[Choice] | None:
        for offer in self._offers:
            if offer.pool.has_duplicates and not is_skipped(offer.pool, self._minor):
                raise AllocationError(f"pool {'/'.join(offer.pool.id)} has duplicate device names")
        room = [most for claim in range(len(self._claims)) for most in self._room_in(claim)]
        if len(self._requests) > 1 and self._are_too_few():
            return None
        stack: list[Ways] = []
        while len(stack) < len(self._requests):
            stack.append(self._ways_for(*self._requests[len(stack)], room[len(stack)]))
            while not next(stack[-1], False):
                stack.pop()
                if not stack:
                    return None
        return list(self._chosen)

    def _room_in(self, claim: int) -> list[int]:
        """For each request, how many devices the claim may have after it, given the later ones.

        This matches every `All`, so its faulty selector counts even if it is never reached.
        """
        sizes = [
            [request.count or len(self._candidates_for(claim, request) or ()) for request in each]
            for each in self._claims[claim].requests
        ]
        if (least := sum(map(min, sizes))) > MAX_DEVICES:
            raise AllocationError(too_many_devices(least), claim)
        smallest = [min(filter(None, options), default=0) for options in sizes]
        return [MAX_DEVICES - sum(smallest[later:]) for later in range(1, len(sizes) + 1)]

    def _are_too_few(self) -> bool:
        """Nine requests for eight devices would otherwise be tried in every order."""
        needed = 0
        available: set[DeviceId] = set()
        for claim, alternatives in self._requests:
            request = alternatives[0]
            if len(alternatives) > 1 or request.admin_access or request.count is None:
                continue
            found = self._candidates_for(claim, request) or []
            if any(candidate.miss for candidate in found):
                return False  # the search will tell whether the error is reached
            if all(candidate.share is None for candidate in found):
                needed += request.count
                available.update(candidate.device.id for candidate in found)
        return needed > len(available)

    def _ways_for(self, claim: int, alternatives: tuple[Request, ...], room: int) -> Ways:
        for request in alternatives:
            found = self._candidates_for(claim, request)
            if not found:
                continue
            count = request.count or len(found)
            if count + sum(choice.claim == claim for choice in self._chosen) <= room:
                yield from self._ways_to_take(claim, request, found, count)

    def _ways_to_take(
        self, claim: int, request: Request, found: list[Candidate], count: int, start: int = 0
    ) -> Ways:
        if not count:
            yield True
            return
        for position in range(start, len(found)):
            if len(found) - position < count:
                for candidate in found[position:]:
                    self._raise_if_faulty(claim, request, candidate)
                return
            overrun.check()
            self._steps_left -= 1
            if self._steps_left < 0:
                raise OutOfSteps
            self._raise_if_faulty(claim, request, found[position])
            choice = Choice(claim, request, found[position])
            if self._admits(choice):
                self._take(choice)
                yield from self._ways_to_take(claim, request, found, count - 1, position + 1)
                self._put_back(choice)

    def _candidates_for(self, claim: int, request: Request) -> list[Candidate] | None:
        """With those on which a selector failed, since that counts only if they are reached."""
        overrun.check()
        if request not in self._candidates:
            every = candidates(request, self._offers_for(request), self._index)
            if request.count is None:
                self._candidates[request] = self._all_or_none(claim, request, every)
            else:
                self._candidates[request] = [
                    c for c in every if not c.refusal or self._counts_as_faulty(request, c)
                ]
        return self._candidates[request]

    def _offers_for(self, request: Request) -> Iterator[Offer]:
        """Less those with nothing for it. In a full cluster, few then need matching at all."""
        selectors, is_taken = self._index.selectors_of(request), self._index.is_taken_whole
        looks_at_taken = request.admin_access or request.count is None
        for offer in self._offers:
            if is_skipped(offer.pool, self._minor):
                continue
            if not looks_at_taken and all(is_taken(device.id) for device in offer.devices):
                continue
            if any(not miss or miss.error for miss in offer.select(selectors)):
                yield offer

    def _all_or_none(
        self, claim: int, request: Request, every: Iterator[Candidate]
    ) -> list[Candidate] | None:
        matching = []
        for candidate in every:
            self._raise_if_faulty(claim, request, candidate)
            if candidate.is_among_all:
                matching.append(candidate)
        sees_all = all(offer.pool.is_sound for offer in self._offers)
        return matching if sees_all and not any(c.refusal for c in matching) else None

    def _counts_as_faulty(self, request: Request, candidate: Candidate) -> bool:
        """A device that is taken is passed over before its selectors are looked at."""
        if not (candidate.miss and candidate.miss.error):
            return False
        return request.admin_access or not self._index.is_taken_whole(candidate.device.id)

    def _raise_if_faulty(self, claim: int, request: Request, candidate: Candidate) -> None:
        if not (candidate.miss and candidate.miss.error):
            return
        if self._is_taken(candidate.device.id, claim, request):
            return  # it is passed over
        position, error = candidate.miss
        in_class = len(self._index.selectors_of(request)) - len(request.selectors)
        said = f": {error}"
        if self._minor >= SELECTOR_ERROR_DETAILS and "runtime error" in error:
            hint = _MISSING_KEY_HINT if "no such key:" in error else ""
            said = f" on device {'/'.join(candidate.device.id)}{said}{hint}"
        if position < in_class:
            raise AllocationError(f"class {request.device_class}: selector #{position}{said}")
        raise AllocationError(f"selector #{position - in_class}{said}", claim)

    def _is_taken(self, device: DeviceId, claim: int, request: Request) -> bool:
        """By an earlier choice. Admin access is kept only from what its own claim has taken."""
        return any(
            other.candidate.share is None and (other.claim == claim or not request.admin_access)
            for other in self._by_device.get(device, ())
        )

    def _admits(self, choice: Choice) -> bool:
        """Whether it goes with the choices so far."""
        constraints = self._claims[choice.claim].constraints
        return self._has_room(choice) and all(self._meets(rule, choice) for rule in constraints)

    def _has_room(self, choice: Choice) -> bool:
        device, pool, _, share, _ = choice.candidate
        if others := self._by_device.get(device.id):
            if share is None:
                if self._is_taken(device.id, choice.claim, choice.request):
                    return False
            else:
                shares = [other.candidate.share for other in others]
                if not fits(device, [*self._index.shares_of(device.id), *shares, share]):
                    return False
        if not (draws := self._new_draws(choice)):
            return True
        held = self._index.drawn_from(pool)
        return all(
            held[id] + self._drawn[id] + amount <= pool.counters.get(id, 0)
            for id, amount in draws.items()
        )

    def _meets(self, constraint: Constraint, choice: Choice) -> bool:
        def attribute_of(choice: Choice) -> Attribute | None:
            return choice.candidate.device.properties.attribute(constraint.attribute)

        if not choice.request.is_among(constraint.requests):
            return True
        if (attribute := attribute_of(choice)) is None:
            return False
        others = (
            attribute_of(other)
            for other in self._chosen
            if other.claim == choice.claim and other.request.is_among(constraint.requests)
        )
        if constraint.distinct:
            return attribute not in others
        return attribute == next(others, attribute)

    def _new_draws(self, choice: Choice) -> dict[CounterId, int] | None:
        """A device draws on its counters once, however many share it."""
        id = choice.candidate.device.id
        in_use = id in self._index.holders or self._by_device.get(id)
        if in_use and choice.candidate.share is not None:
            return None
        return choice.candidate.pool.draws.get(id)

    def _take(self, choice: Choice) -> None:
        if draws := self._new_draws(choice):
            self._drawn.update(draws)
        self._chosen.append(choice)
        self._by_device.setdefault(choice.candidate.device.id, []).append(choice)

    def _put_back(self, choice: Choice) -> None:
        self._chosen.pop()
        self._by_device[choice.candidate.device.id].pop()
        if draws := self._new_draws(choice):
            self._drawn.subtract(draws)
