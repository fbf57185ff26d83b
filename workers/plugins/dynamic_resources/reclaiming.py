"""For a pod in a queue or quota: the devices that victims would free, and those kept for nominees.

kube-scheduler does neither, so other pods never get here.
"""

from collections import Counter
from collections.abc import Collection, Iterator

from workers.model import Pod
from workers.model.claims import DeviceUse, ResourceClaim
from workers.model.extended import resource_names
from workers.plugins import Change, Placement, Rejected
from workers.plugins.devices.index import Devices
from workers.plugins.devices.outlook import Outlook
from workers.plugins.devices.pools import Offer
from workers.plugins.dynamic_resources.allocator import AllocationError, OutOfSteps
from workers.plugins.dynamic_resources.candidates import candidates
from workers.plugins.dynamic_resources.claims import existing_claims
from workers.plugins.dynamic_resources.needs import Claimant, Needs, needs_of
from workers.plugins.dynamic_resources.searches import Problem


def may_use_devices(pod: Pod) -> bool:
    return bool(pod.resource_claims or pod.spec.extended_requests)


class Reclaiming:
    """Follows a dry run, which takes victims off a node and puts nominees on it."""

    def __init__(self, index: Devices, steps: int) -> None:
        self._index, self._cluster, self._steps = index, index.cluster, steps
        self._plans = bool(index.cluster.planning)
        self._moves: Counter[str] = Counter()
        self._removed: set[str] = set()
        self._nominees: dict[str, Pod] = {}
        self._kept_on: dict[int, list[DeviceUse]] = {}
        """By row, what the last dry run found to be held for nominees."""

    def add(self, pod: Pod, change: Change) -> None:
        if not may_use_devices(pod):
            return
        uid = pod.uid
        self._moves[uid] += change
        self._removed.discard(uid)
        self._nominees.pop(uid, None)
        if uid not in self._cluster.nominees:
            if self._moves[uid] < 0:
                self._removed.add(uid)
        elif self._moves[uid] > 0 and self._cluster.has_a_limit(pod):
            self._nominees[uid] = pod

    @property
    def has_moved_pods(self) -> bool:
        return bool(self._removed or self._nominees)

    def fits(self, needs: Needs, row: int) -> bool:
        kept = self._kept_for_nominees(row, needs)
        if self._nominees:
            self._kept_on[row] = kept
        if kept and self._would_keep_alive(needs.claims, kept):
            return False
        if needs.searches is None:
            return True
        devices = self._devices(needs, kept)
        try:
            return needs.searches.problem.solve(self._offers(row), devices) is not None
        except (AllocationError, OutOfSteps):
            return False

    def devices_for(self, needs: Needs, row: int) -> Devices:
        """To choose from, on a row that has passed."""
        return self._devices(needs, self._kept_on.get(row, []))

    def _devices(self, needs: Needs, kept: list[DeviceUse]) -> Devices:
        def is_removed(placement: Placement) -> bool:
            return placement.pod.uid in self._removed

        leaves = is_removed if self._plans or self._removed else None
        return Outlook(self._index, leaves, needs.allocated, kept).devices()

    def _offers(self, row: int) -> tuple[Offer, ...]:
        return self._index.pools().offers_for(self._cluster.table.infos[row].node)

    # Nominees

    def _is_leaving(self, placement: Placement) -> bool:
        leaves = placement.leaving or placement.pod.uid in self._removed
        return leaves and not self._cluster.is_stuck(placement)

    def _kept_for_nominees(self, row: int, own: Needs) -> list[DeviceUse]:
        """What they would be given once their victims have gone. This needs no record to last."""
        kept: list[DeviceUse] = []
        seen = {claim.key for claim in own.claims if claim.uid not in own.allocated}
        for _, nominee in sorted(self._nominees.items()):
            claims = self._claims_of(nominee, row)
            has = [claim.uid for claim in claims if self._index.allocation_of(claim)]
            wants = [claim for claim in claims if claim.uid not in has and claim.key not in seen]
            seen.update(claim.key for claim in wants)
            devices = Outlook(self._index, self._is_leaving, has, kept).devices()
            kept += self._wanted_by(wants, row, devices)
        return kept

    def _claims_of(self, nominee: Pod, row: int) -> list[ResourceClaim]:
        try:
            claimant = Claimant.of(nominee, self._cluster)
            every = needs_of(claimant, self._index) if claimant else ()
            return next((needs.claims for needs in every if needs.rows[row]), [])
        except Rejected:  # its own attempt says why
            return []

    def _wanted_by(
        self, claims: list[ResourceClaim], row: int, devices: Devices
    ) -> list[DeviceUse]:
        offers, specs = self._offers(row), [claim.spec for claim in claims]
        requests = [request for spec in specs for each in spec.requests for request in each]
        if not all(devices.device_class(request.device_class) for request in requests):
            return []
        try:
            choices = Problem.of(specs, self._steps, devices).solve(offers, devices)
        except (AllocationError, OutOfSteps):
            return []
        if choices is not None:
            chosen = (each.candidate for each in choices if not each.request.admin_access)
            return [DeviceUse(each.device.id, each.share) for each in chosen]
        # It keeps room as that comes free, so it keeps every device that it could use.
        usable = (c for request in requests for c in candidates(request, offers, devices))
        return [DeviceUse(each.device.id, None) for each in usable if not each.refusal]

    def _would_keep_alive(self, claims: list[ResourceClaim], kept: list[DeviceUse]) -> bool:
        """A victim's replacement must not join its claim, which would then never be freed."""
        index, wanted = self._index, {use.device for use in kept}
        outlook = Outlook(index, self._is_leaving)
        freed = (claim for claim in claims if outlook.frees(claim.uid, claim.key))
        return any(use.device in wanted for claim in freed for use in index.uses_of(claim.uid))

    # For the planner

    def is_clearing(self, row: int) -> bool:
        outlook, holders = Outlook(self._index), self._index.holders
        devices = (device.id for offer in self._offers(row) for device in offer.devices)
        owners = (each for device in devices for each in holders.get(device, {}).items())
        return any(outlook.frees(uid, owner.claim) for uid, owner in owners)

    def names_of(self, claims: Collection[ResourceClaim]) -> Iterator[str]:
        requests = (request for c in claims for each in c.spec.requests for request in each)
        for request in requests:
            yield from resource_names(request.device_class, self._cluster)

    def held_by(self, pod: Pod) -> int:
        return sum(len(self._index.uses_of(c.uid)) for c in existing_claims(pod, self._index))
