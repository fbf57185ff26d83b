"""What to measure and at what size."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path


class Part(StrEnum):
    THROUGHPUT = "throughput"
    TRACING = "tracing"
    LATENCY = "latency"
    OVERTAKE = "overtake"
    LONE_POD = "lone-pod"
    NO_API = "no-api"
    FAN_OUT = "fan-out"
    OFFLOAD = "offload"
    COSTLY_PLUGIN = "costly-plugin"
    SLEEPING_PLUGIN = "sleeping-plugin"
    SCALE = "scale"
    MEMORY = "memory"
    GANGS = "gangs"
    QUEUES = "queues"
    LARGE_GANG = "large-gang"
    WAITING_GANGS = "waiting-gangs"
    QUOTAS = "quotas"
    EVICTING_GANG = "evicting-gang"
    PACKING = "packing"
    SHADOW = "shadow"


class Contender(StrEnum):
    KUBE_SCHEDULER = "kube-scheduler"
    BERTH = "berth"
    CEILING = "ceiling"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A size of None is the part's own default."""

    workloads: tuple[str, ...] = ()
    contenders: tuple[Contender, ...] = tuple(Contender)
    nodes: int | None = None
    pods: int | None = None
    runs: int | None = None
    cap: float | None = None  # seconds
    rate: float = 100  # pods a second, for latency
    replicas: int = 2
    workers: int = 2
    berth_flags: tuple[str, ...] = ()
    berth_env: Mapping[str, str] = field(default_factory=dict)
    openb: tuple[Path, Path] | None = None

    def run_numbers(self, default: int) -> range:
        return range(1, (self.runs or default) + 1)
