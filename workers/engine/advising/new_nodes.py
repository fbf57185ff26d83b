"""Makes up the nodes that a unit lacks, and describes them only once it has started on them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import islice, product
from typing import NamedTuple

from msgspec.structs import replace

from workers.engine.advising.supposing import Result, Supposed
from workers.model import Labels, Node, NodeTerm, Pod, Requirement, Selector, format_quantity
from workers.model.pod_spec import PodSpec
from workers.model.requests import Resources
from workers.model.selectors import as_int64
from workers.state.table import ABSENT

_HOSTNAME, _ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
_NAME = "(new node {})"
"""No real node or label can have such a name."""
_WITH_DEVICES = {"(has the devices)": ""}
_MOST_NODES = 512
"""The table keeps the rows, for the next nodes to come."""
_MODELS, _TERMS, _NAMED = 6, 4, 8
_SHARE_OF_LIMIT = 1 / 3


class _Sketch(NamedTuple):
    """What is said of a new node. It has no taints."""

    room: Resources
    pods: int
    labels: tuple[tuple[str, str], ...]
    like: str
    """A node whose other labels it has too."""
    features: tuple[str, ...]
    has_devices: bool


def nodes_to_add(unit: Supposed, placed: Mapping[str, str], near: Sequence[str]) -> str:
    """Empty if none were found. `placed` members have room, and `near` nodes nearly suit."""
    group, has_time = unit.group, unit.state.limit.timer(_SHARE_OF_LIMIT)
    left_out = [pod for pod in group.members if pod.uid not in placed]
    # With a domain to keep to, or roles to fill, room for those who were left out may not do.
    choices = [left_out[: max(1, group.minimum - len(placed))], left_out, list(group.members)]
    models, tried = _models(unit, [*placed.values(), *near]), set()
    for pods, alike, packed, model in product(choices, (False, True), (True, False), models):
        sketches = _sketches(unit, pods, model, alike=alike, packed=packed)
        if not sketches or sketches.total() > _MOST_NODES or frozenset(sketches.items()) in tried:
            continue
        tried.add(frozenset(sketches.items()))
        equipped = _given_devices(unit, pods)
        if (result := _tried(equipped, sketches, model)).excess:
            whole = _sketches(unit, pods, model, alike=alike, packed=True, whole=True)
            sketches = _enough_for_the_limit(equipped, whole, model)
            if not sketches:
                break
            result = _tried(equipped, sketches, model)
        if result.starts:
            kinds = "; and ".join(_words(each, count) for each, count in sketches.items())
            return f"add {kinds}"
        if not has_time():
            break
    return ""


def _tried(unit: Supposed, sketches: Counter[_Sketch], model: Node) -> Result:
    return unit.tried([_node(i, each, model) for i, each in enumerate(sketches.elements())])


def _enough_for_the_limit(
    unit: Supposed, sketches: Counter[_Sketch], model: Node
) -> Counter[_Sketch]:
    """New room goes first to what others are guaranteed. Empty if no number of nodes will do."""
    [(usual, _)] = sketches.most_common(1)

    def with_more(count: int) -> Counter[_Sketch]:
        return sketches + Counter({usual: count})

    def excess(count: int) -> int:
        return _tried(unit, with_more(count), model).excess

    more, before, most = 0, 0, _MOST_NODES - sketches.total()
    while left := excess(more):
        if left == before or more >= most:
            return Counter()
        more, before = min(most, 2 * more or 1), left
    return with_more(bisect_left(range(more), True, key=lambda count: not excess(count)))


def _models(unit: Supposed, first: Sequence[str]) -> list[Node]:
    """Nodes to take a zone or a rack from: one of each domain, then none, for a new one."""
    table, keys = unit.state.table, _topology_keys(unit)
    rows = [*(table.row_of[name] for name in first), *unit.state.layout.rows().tolist()]
    by_domain: dict[tuple[str | None, ...], Node] = {}
    for node in (table.infos[row].node for row in rows):
        by_domain.setdefault(tuple(map(node.labels.get, keys)), node)
    nearest = (table.infos[row].node for row in rows[:2])
    models = {node.name: node for node in (*islice(by_domain.values(), _MODELS), *nearest)}
    return [*models.values(), ABSENT]


def _topology_keys(unit: Supposed) -> list[str]:
    keys = {key for each in unit.group.sets if each.required for key in each.levels[0]}
    for spec in {pod.spec for pod in unit.group.members}:
        keys.update(rule.topology_key for rule in spec.spread if rule.hard)
        keys.update(term.topology_key for term in spec.affinity_terms if not term.weight)
        # A node without a zone passes for any volume's, but a real one would have a zone.
        if spec.volumes and any(_ZONE in node.labels for node in unit.state.cluster.nodes()):
            keys.add(_ZONE)
    return sorted(keys - {_HOSTNAME})


def _sketches(
    unit: Supposed,
    pods: Sequence[Pod],
    model: Node,
    *,
    alike: bool,
    packed: bool,
    whole: bool = False,
) -> Counter[_Sketch]:
    """If `packed`, each takes as many like pods as the largest node that they may use could.

    If `whole`, it has room for that many even if there are fewer.
    """
    sketches: Counter[_Sketch] = Counter()
    domain = {key: model.labels.get(key, "new") for key in _topology_keys(unit)}
    nodes = unit.state.cluster.nodes()
    in_use = {node.labels.get(key) for key in domain for node in nodes} if model is ABSENT else ()
    kinds = Counter((pod.spec, bool(pod.resource_claims)) for pod in pods)
    for spec in dict.fromkeys(pod.spec for pod in unit.group.members):
        selected = _selected_by(spec, domain, model, in_use) or {}
        domain = {key: selected.get(key, value) for key, value in domain.items()}
    for (spec, has_devices), count in kinds.items():
        if (labels := _selected_by(spec, domain, model, in_use)) is None:
            return Counter()
        requests, each = spec.requests.resources, 1
        if packed and (whole or count > 1) and not has_devices:
            usable = filter(spec.selects, nodes)
            each = max(1, max((_copies(requests, node) for node in usable), default=1))
        number = -(-count // each)
        each = each if whole else -(-count // number)
        room = tuple((name, amount * each) for name, amount in requests)
        said = tuple(sorted(labels.items())), model.name if alike else ""
        sketches[_Sketch(room, each, *said, spec.node_features, has_devices)] += number
    return sketches


def _copies(requests: Resources, node: Node) -> int:
    return min(node.allocatable.get(name, 0) // amount for name, amount in (*requests, ("pods", 1)))


def _selected_by(
    spec: PodSpec, domain: Labels, model: Node, in_use: Container[str | None]
) -> Labels | None:
    terms = spec.node_affinity.required.terms if spec.node_affinity.required else (NodeTerm(),)
    solved = (_labels(spec.node_selector, term, domain, model, in_use) for term in terms[:_TERMS])
    return next((labels for labels in solved if labels is not None), None)


def _labels(
    selector: Selector, term: NodeTerm, domain: Labels, model: Node, in_use: Container[str | None]
) -> Labels | None:
    """The fewest that the pod selects. None if it names other nodes, or contradicts itself.

    Values that are `in_use` come last, so that the node can open a domain of its own.
    """
    labels, by_key = dict(domain), dict[str, list[Requirement]]()
    for rule in (*selector.requirements, *term.labels.requirements):
        by_key.setdefault(rule.key, []).append(rule)
    for key, rules in by_key.items():
        values = [_NAME] if key == _HOSTNAME else _values(labels.get(key), model, rules)
        ordered = sorted(values, key=lambda value: value is not None and value in in_use)
        fitting = (value for value in ordered if all(rule.accepts(value) for rule in rules))
        if not (found := list(islice(fitting, 1))):
            return None
        labels.pop(key, None)
        if found[0] is not None and key != _HOSTNAME:
            labels[key] = found[0]
    return labels


def _values(usual: str | None, model: Node, rules: list[Requirement]) -> Iterator[str | None]:
    yield from (usual, model.labels.get(rules[0].key))
    for rule in rules:
        if rule.operator == "In":
            yield from rule.values
        elif rule.operator in ("Gt", "Lt") and (bound := as_int64(rule.values[0])) is not None:
            yield str(bound + (1 if rule.operator == "Gt" else -1))
    yield from ("true", None)


def _node(number: int, sketch: _Sketch, model: Node) -> Node:
    name = _NAME.format(number)
    labels = {**(model.labels if sketch.like else {}), **dict(sketch.labels), _HOSTNAME: name}
    return replace(
        ABSENT,
        uid=name,
        name=name,
        key=name,
        unschedulable=False,
        labels=labels | (_WITH_DEVICES if sketch.has_devices else {}),
        allocatable={**dict(sketch.room), "pods": sketch.pods},
        declared_features=frozenset(sketch.features),
    )


def _given_devices(unit: Supposed, pods: Sequence[Pod]) -> Supposed:
    """Devices cannot be made up. So these pods lose their claims, and keep to the new nodes."""
    uids = {pod.uid for pod in pods if pod.resource_claims}

    def edit(pod: Pod) -> Pod:
        if pod.uid not in uids:
            return pod
        selector = Selector.of(_WITH_DEVICES, pod.spec.node_selector.requirements)
        return replace(pod, resource_claims=(), spec=replace(pod.spec, node_selector=selector))

    return unit.edited([edit])


def _words(sketch: _Sketch, count: int) -> str:
    amounts = [f"{format_quantity(name, amount)} {name}" for name, amount in sketch.room]
    has = [f"{_listed(amounts)} free"] if amounts else []
    if sketch.has_devices:
        has.append("the devices that one pod claims")
    if labels := [f"{key}={value}" for key, value in sketch.labels]:
        has.append(f"the label{'s' * (len(labels) > 1)} {_listed(labels)}")
    if sketch.like:
        has.append(f"the {'other ' * bool(labels)}labels of {sketch.like}")
    if sketch.features:
        has.append(f"a kubelet that declares {_listed(sketch.features)}")
    nodes = "a node" if count == 1 else f"{count:,} nodes{', each' * bool(has)}"
    return f"{nodes} with {', and '.join(has)}" if has else nodes


def _listed(words: Sequence[str]) -> str:
    if len(words) > _NAMED:
        words = [*words[:_NAMED], f"the {len(words) - _NAMED:,} others that it asks for"]
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))
