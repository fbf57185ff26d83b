"""The tree of Queues as docs/queues.md describes it: who is in which, and their shares."""

from collections import Counter
from fractions import Fraction
from functools import cache
from math import floor, inf

from tests.reference import resources
from tests.reference.objects import annotations, dig, name
from tests.world.objects import CARDS, GPU, NAMESPACES, QUEUE_NAME

ROOT = "root"
DEEPEST = 16


class Tree:
    """A queue is its name. One that does not hang from the root is in no path."""

    def __init__(self, queues):
        self.objects = {name(queue): queue for queue in queues}
        self.paths, self.children, self._faulty = {}, {}, set()
        self._faulty = set(filter(self._is_faulty, self.objects))
        self._attach(ROOT, ())
        for method in ("_read", "guarantee", "deserved", "limit", "_divide"):  # it never changes
            setattr(self, method, cache(getattr(self, method)))
        named = ("deserved", "guarantee.resource")
        self.governed = {r for q in self.paths for field in named for r in self._read(q, field)}
        self.guaranteed = {r for q in self.paths for r in self._read(q, "guarantee.resource")}
        self.bounded = self.guaranteed | {
            r for q in self.paths for r in self._read(q, "capability")
        }

    def _attach(self, queue, above):
        self.paths[queue] = (queue, *above)
        below = (each for each in sorted(self.objects) if self.spec(each, "parent", ROOT) == queue)
        self.children[queue] = list(below) if len(above) < DEEPEST else []
        for child in self.children[queue]:
            self._attach(child, self.paths[queue])

    def _is_faulty(self, queue):
        bounds = [
            self.spec(queue, field, {})
            for field in ("deserved", "guarantee.resource", "capability")
        ]
        if not all(
            isinstance(each, dict) and each.keys() <= {"cpu", GPU, CARDS} for each in bounds
        ):
            return True
        numbers = [self.spec(queue, "weight", 1), self.spec(queue, "priority", 0)]
        numbers += [amount for each in bounds for amount in each.values()]
        return (
            not all(str(number).isdigit() for number in numbers)
            or not isinstance(self.spec(queue, "reclaimable", True), bool)
            or self.spec(queue, "affinity")
            or any(int(n) > int(bounds[2].get(r, n)) for r, n in bounds[1].items())
        )

    def spec(self, queue, field, default=None):
        """Of a faulty one, only the parent counts."""
        counts = field == "parent" or queue not in self._faulty
        return dig(self.objects.get(queue, {}), f"spec.{field}", default) if counts else default

    def is_stopped(self, queue):
        return queue not in self.paths or not self._faulty.isdisjoint(self.paths[queue])

    def _read(self, queue, field):
        return dict(resources.whole_units(resources.amounts(self.spec(queue, field, {}))))

    def capability(self, queue, resource):
        return self._read(queue, "capability").get(resource, inf)

    def guarantee(self, queue, resource):
        below = sum(self.guarantee(child, resource) for child in self.children[queue])
        return max(below, self._read(queue, "guarantee.resource").get(resource, 0))

    def deserved(self, queue, resource):
        below = sum(self.deserved(child, resource) for child in self.children[queue])
        written = self._read(queue, "deserved").get(resource, below)
        return max(written, self.guarantee(queue, resource))

    def limit(self, queue, resource):
        """Whatever the cluster's size, since nodes can be added."""
        if queue == ROOT:
            return inf
        parent = self.paths[queue][1]
        others = sum(self.guarantee(q, resource) for q in self.children[parent] if q != queue)
        left = max(self.limit(parent, resource) - others, self.guarantee(queue, resource))
        return min(self.capability(queue, resource), left)

    # Who is in which

    def named_by(self, pod, api):
        by_group = dig(api.get(*pod.group), "spec.queue") if pod.group else None
        annotated = annotations(pod.obj).get(QUEUE_NAME) or self._of_namespace(pod, api)
        if by_group == "default":
            return annotated or (by_group in self.objects and by_group)
        return by_group or annotated

    def queue_of(self, pod, api):
        named = self.named_by(pod, api)
        leaf = named if self.children.get(named) == [] else None
        home = self._of_namespace(pod, api)
        if named and home in self.objects and not self._admits(leaf, pod.namespace):
            above = self.paths.get(home, [home])
            return next((queue for queue in above if self._admits(queue, pod.namespace)), ROOT)
        return named if named and self._admits(named, pod.namespace) else None

    def refuses(self, pod, api):
        if not (queue := self.named_by(pod, api)):
            return False
        if self.is_stopped(queue) or self.children[queue]:
            return True
        states = (dig(self.objects[q], "status.state", "Open") for q in self.paths[queue][:-1])
        return set(states) != {"Open"} or not self._admits(queue, pod.namespace)

    def _of_namespace(self, pod, api):
        namespace = api.get("Namespace", pod.namespace)
        return namespace and annotations(namespace).get(QUEUE_NAME)

    def _admits(self, queue, namespace):
        path = (self.objects[q] for q in self.paths.get(queue, [queue]) if q in self.objects)
        lists = (annotations(each).get(NAMESPACES, namespace).split(",") for each in path)
        return queue in self.objects and all(namespace in listed for listed in lists)

    # Shares

    def shares(self, supply, demands):
        """`demands` are the leaves', by queue and then by resource."""
        shares = {queue: {} for queue in self.paths}
        for resource in self.governed or {r for demand in demands.values() for r in demand}:
            shares[ROOT][resource] = supply[resource]
            for queue, children in self.children.items():
                wants = tuple((each, self.demand(each, resource, demands)) for each in children)
                own = ("", demands.get(queue, Counter())[resource])  # from before it had children
                parts = self._divide(shares[queue][resource], (*wants, own), resource)
                for child in children:
                    shares[child][resource] = parts[child]
        return shares

    def demand(self, queue, resource, demands):
        below = sum(self.demand(child, resource, demands) for child in self.children[queue])
        asked = below + demands.get(queue, Counter())[resource]
        return min(max(asked, self.guarantee(queue, resource)), self.capability(queue, resource))

    def _divide(self, amount, wants, resource):
        demands = dict(wants)
        least, due = {"": 0}, {"": 0}
        for queue in filter(None, demands):
            least[queue], due[queue] = (
                self.guarantee(queue, resource),
                self.deserved(queue, resource),
            )
            if self.is_stopped(queue):  # nothing is taken back from it
                least[queue] = due[queue] = demands[queue]
        rounds = [
            {queue: (least[queue], least[queue]) for queue in demands},
            {queue: (due[queue], due[queue] - least[queue]) for queue in demands},
        ]
        for priority in sorted({self.spec(q, "priority", 0) for q in demands}, reverse=True):
            alike = (queue for queue in demands if self.spec(queue, "priority", 0) == priority)
            rounds.append({queue: (inf, self.spec(queue, "weight", 1)) for queue in alike})
        shares = Counter(dict.fromkeys(demands, 0))
        for marks in rounds:
            more = {q: min(mark, demands[q]) - shares[q] for q, (mark, _) in marks.items()}
            rates = {queue: rate for queue, (_, rate) in marks.items() if more[queue] > 0}
            shares.update(_pour(amount - shares.total(), more, rates))
        return shares


def _pour(amount, wants, rates):
    """All rise together until the next has what it wants, and so on while anything is left."""
    got = dict.fromkeys(rates, Fraction(0))
    while (rising := [q for q in rates if got[q] < wants[q]]) and sum(got.values()) < amount:
        until_empty = (amount - sum(got.values())) / sum(rates[queue] for queue in rising)
        step = min(until_empty, *((wants[queue] - got[queue]) / rates[queue] for queue in rising))
        for queue in rising:
            got[queue] += step * rates[queue]
    whole = {queue: floor(part) for queue, part in got.items()}
    leftover = int(sum(got.values()) - sum(whole.values()))
    for queue in sorted(got, key=lambda queue: (whole[queue] - got[queue], queue))[:leftover]:
        whole[queue] += 1
    return whole
