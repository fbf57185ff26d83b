"""What drivers and administrators publish: ResourceSlices, DeviceClasses and DeviceTaintRules."""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, ClassVar

from msgspec import field

from workers.model.base import Metadata, Record, Shape, Value
from workers.model.node import Toleration
from workers.model.quantity import Quantity, amount
from workers.model.selectors import NodeSelector, NodeSelectorShape
from workers.model.sharing import share

DeviceId = tuple[str, str, str]
"""Driver, pool and name."""
Amounts = tuple[tuple[str, int], ...]
"""Quantities in billionths, sorted by name."""
Json = dict[str, Any]
TextTest = Callable[[str], bool]
Reads = Mapping[str, tuple[TextTest, ...] | None]
"""The names that a selector reads, in any domain. Where it learns no more of a string than the
outcome of some tests, those tests."""


def read_amounts(quantities: Mapping[str, Quantity], path: str) -> Amounts:
    return tuple(
        (name, amount(quantity, f"{path}.{name}", validated=False))
        for name, quantity in sorted(quantities.items())
    )


def qualified(name: str, driver: str) -> str:
    """A bare name of an attribute or a capacity is in the driver's domain."""
    return name if "/" in name else f"{driver}/{name}"


def _bare(name: str) -> str:
    return name.split("/", 1)[-1]


class Attribute(Value, frozen=True):
    name: str
    """With its domain."""
    type: str
    value: int | bool | str


class Capacity(Value, frozen=True):
    name: str
    """As the driver wrote it."""
    value: int
    default: int | None = None
    valid_values: tuple[int, ...] = ()
    minimum: int = 0
    maximum: int | None = None
    step: int = 0

    def consumed_by(self, request: int | None) -> int | None:
        """The request, rounded up as the policy demands. None if the policy rules it out."""
        if request is None:
            return self.value if self.default is None else self.default
        if self.valid_values:
            return next((value for value in self.valid_values if value >= request), None)
        request = max(request, self.minimum)
        if self.step:
            request += (self.minimum - request) % self.step
        return request if self.maximum is None or request <= self.maximum else None


class Properties(Value, frozen=True):
    """All of a device that a selector can read."""

    driver: str
    attributes: tuple[Attribute, ...] = ()
    capacities: tuple[Capacity, ...] = ()
    allow_multiple_allocations: bool = False

    def attribute(self, name: str) -> Attribute | None:
        return next((attribute for attribute in self.attributes if attribute.name == name), None)

    def names(self) -> Iterator[str]:
        """Of its attributes and capacities, without their domains."""
        return (_bare(each.name) for part in (self.attributes, self.capacities) for each in part)

    def with_only(self, names: Container[str]) -> "Properties":
        return Properties(
            self.driver,
            tuple([each for each in self.attributes if _bare(each.name) in names]),
            tuple([each for each in self.capacities if _bare(each.name) in names]),
            self.allow_multiple_allocations,
        )


class DeviceTaint(Value, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""

    def is_tolerated_by(self, toleration: Toleration) -> bool:
        if toleration.effect not in ("", self.effect) or toleration.key not in ("", self.key):
            return False
        return toleration.operator == "Exists" or toleration.value == self.value

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"


class Reach(Value, frozen=True):
    """The nodes that can use a device: one by name, those that a selector picks, or else all."""

    node_name: str = ""
    selector: NodeSelector | None = None


class Device(Value, frozen=True, kw_only=True):
    id: DeviceId
    properties: Properties
    reach: Reach
    taints: tuple[DeviceTaint, ...]
    consumes: tuple[tuple[str, Amounts], ...]
    """What it draws from each counter set while it is allocated."""
    binds_to_node: bool
    binding_conditions: tuple[str, ...]
    binding_failure_conditions: tuple[str, ...]
    skip_node_operations: tuple[str, ...]


class ResourceSlice(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "ResourceSlice"
    driver: str
    pool: str
    generation: int
    slice_count: int
    devices: tuple[Device, ...]
    counter_sets: Mapping[str, Amounts]


class DeviceClass(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "DeviceClass"
    created: str
    selectors: tuple[str, ...]
    config: tuple[Json, ...]
    extended_resource_name: str


class DeviceTaintRule(Record, frozen=True, kw_only=True):
    kind: ClassVar[str] = "DeviceTaintRule"
    selector: DeviceId | None
    """An empty part matches anything. None matches no device."""
    taint: DeviceTaint

    def selects(self, device: DeviceId) -> bool:
        return self.selector is not None and all(
            wanted in ("", part) for wanted, part in zip(self.selector, device, strict=True)
        )


class _Attribute(Shape, rename={"integer": "int", "boolean": "bool"}):
    integer: int | None = None
    boolean: bool | None = None
    string: str | None = None
    version: str | None = None

    def read(self, name: str) -> Attribute | None:
        """None for a type that a later Kubernetes has added."""
        values = {
            "int": self.integer,
            "bool": self.boolean,
            "string": self.string,
            "version": self.version,
        }
        for type, value in values.items():
            if value is not None:
                return share(Attribute(name, type, value))
        return None


class _Range(Shape):
    min: Quantity = 0
    max: Quantity | None = None
    step: Quantity = 0


class _Policy(Shape):
    default: Quantity | None = None
    valid_values: tuple[Quantity, ...] = ()
    valid_range: _Range = field(default_factory=_Range)


class _Capacity(Shape):
    value: Quantity = 0
    request_policy: _Policy = field(default_factory=_Policy)

    def read(self, name: str, path: str) -> Capacity:
        def number(quantity: Quantity) -> int:
            return amount(quantity, f"{path}.{name}", validated=False)

        policy, bounds = self.request_policy, self.request_policy.valid_range
        return Capacity(
            share(name),
            number(self.value),
            default=None if policy.default is None else number(policy.default),
            valid_values=tuple(sorted(map(number, policy.valid_values))),
            minimum=number(bounds.min),
            maximum=None if bounds.max is None else number(bounds.max),
            step=number(bounds.step),
        )


class _Counter(Shape):
    value: Quantity = 0


class _Counters(Shape):
    name: str = ""
    counter_set: str = ""
    counters: dict[str, _Counter] = field(default_factory=dict)

    def read(self, path: str) -> Amounts:
        return read_amounts({name: c.value for name, c in self.counters.items()}, path)


class _NodeSelection(Shape):
    node_name: str = ""
    node_selector: NodeSelectorShape | None = None
    all_nodes: bool = False

    def reach(self, path: str) -> Reach:
        if self.node_name or self.all_nodes:
            return Reach(share(self.node_name))
        selector = self.node_selector or NodeSelectorShape()
        return Reach(selector=selector.read(f"{path}.nodeSelector"))


class _Device(_NodeSelection):
    name: str = ""
    attributes: dict[str, _Attribute] = field(default_factory=dict)
    capacity: dict[str, _Capacity] = field(default_factory=dict)
    consumes_counters: tuple[_Counters, ...] = ()
    taints: tuple[DeviceTaint, ...] = ()
    binds_to_node: bool = False
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()
    allow_multiple_allocations: bool = False

    def read(self, spec: "_SliceSpec", reach: Reach | None, path: str) -> Device:
        driver = share(spec.driver)
        attributes = (raw.read(qualified(name, driver)) for name, raw in self.attributes.items())
        capacities = (raw.read(name, f"{path}.capacity") for name, raw in self.capacity.items())
        return Device(
            id=(driver, spec.pool.name, share(self.name)),
            properties=Properties(
                driver,
                tuple(filter(None, attributes)),
                tuple(sorted(capacities, key=lambda capacity: capacity.name)),
                self.allow_multiple_allocations,
            ),
            reach=reach or self.reach(path),
            taints=self.taints,
            consumes=tuple(
                (drawn.counter_set, drawn.read(f"{path}.consumesCounters"))
                for drawn in self.consumes_counters
            ),
            binds_to_node=self.binds_to_node,
            binding_conditions=self.binding_conditions,
            binding_failure_conditions=self.binding_failure_conditions,
            skip_node_operations=spec.skip_node_operations,
        )


class _Pool(Shape):
    name: str = ""
    generation: int = 0
    resource_slice_count: int = 1


class _SliceSpec(_NodeSelection):
    driver: str = ""
    pool: _Pool = field(default_factory=_Pool)
    per_device_node_selection: bool = False
    devices: tuple[_Device, ...] = ()
    shared_counters: tuple[_Counters, ...] = ()
    skip_node_operations: tuple[str, ...] = ()


class ResourceSliceShape(Shape):
    metadata: Metadata
    spec: _SliceSpec = field(default_factory=_SliceSpec)

    def read(self) -> ResourceSlice:
        spec, driver = self.spec, share(self.spec.driver)
        reach = None if spec.per_device_node_selection else spec.reach("spec")
        return ResourceSlice(
            **self.metadata.identity(namespaced=False),
            driver=driver,
            pool=spec.pool.name,
            generation=spec.pool.generation,
            slice_count=spec.pool.resource_slice_count,
            devices=tuple(
                device.read(spec, reach, f"spec.devices[{i}]")
                for i, device in enumerate(spec.devices)
            ),
            counter_sets={c.name: c.read("spec.sharedCounters") for c in spec.shared_counters},
        )


class _Cel(Shape):
    expression: str = ""


class DeviceSelectorShape(Shape):
    cel: _Cel = field(default_factory=_Cel)


def read_selectors(selectors: tuple[DeviceSelectorShape, ...]) -> tuple[str, ...]:
    return tuple(share(selector.cel.expression) for selector in selectors)


class _ClassSpec(Shape):
    selectors: tuple[DeviceSelectorShape, ...] = ()
    config: tuple[Json, ...] = ()
    extended_resource_name: str = ""


class DeviceClassShape(Shape):
    metadata: Metadata
    spec: _ClassSpec = field(default_factory=_ClassSpec)

    def read(self) -> DeviceClass:
        return DeviceClass(
            **self.metadata.identity(namespaced=False),
            created=self.metadata.creation_timestamp,
            selectors=read_selectors(self.spec.selectors),
            config=self.spec.config,
            extended_resource_name=self.spec.extended_resource_name,
        )


class _RuleSelector(Shape):
    driver: str = ""
    pool: str = ""
    device: str = ""


class _RuleSpec(Shape):
    device_selector: _RuleSelector | None = None
    taint: DeviceTaint = DeviceTaint()


class DeviceTaintRuleShape(Shape):
    metadata: Metadata
    spec: _RuleSpec = field(default_factory=_RuleSpec)

    def read(self) -> DeviceTaintRule:
        selector = self.spec.device_selector
        return DeviceTaintRule(
            **self.metadata.identity(namespaced=False),
            selector=(selector.driver, selector.pool, selector.device) if selector else None,
            taint=self.spec.taint,
        )
