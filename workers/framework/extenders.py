"""Scheduler extenders as configured: HTTP services that filter, score, approve victims or bind."""

from collections.abc import Iterable

from msgspec import Struct

from workers.model import Pod


class ExtenderTLS(Struct, frozen=True, kw_only=True):
    """Data is PEM, and goes before a file. Only `berth run` reads the files."""

    insecure: bool = False
    server_name: str = ""
    ca_file: str = ""
    cert_file: str = ""
    key_file: str = ""
    ca_data: bytes = b""
    cert_data: bytes = b""
    key_data: bytes = b""

    def __repr__(self) -> str:
        return "ExtenderTLS(...)"  # it may hold a key


class Extender(Struct, frozen=True, kw_only=True):
    """An empty verb is not called."""

    url_prefix: str
    filter_verb: str = ""
    prioritize_verb: str = ""
    preempt_verb: str = ""
    bind_verb: str = ""
    weight: int = 0
    timeout: float = 5.0
    node_cache_capable: bool = False
    ignorable: bool = False
    managed_resources: frozenset[str] = frozenset()
    """With none, it manages every pod."""
    tls: ExtenderTLS = ExtenderTLS()

    def manages(self, pod: Pod) -> bool:
        requested = (name for name, _ in pod.spec.container_requests.resources)
        return not self.managed_resources or not self.managed_resources.isdisjoint(requested)


def deciding_for(pod: Pod, extenders: Iterable[Extender]) -> tuple[Extender, ...]:
    """Those that have a say in where the pod goes."""
    return tuple(
        extender
        for extender in extenders
        if (extender.filter_verb or extender.prioritize_verb or extender.preempt_verb)
        and extender.manages(pod)
    )


def binder_for(pod: Pod, extenders: Iterable[Extender]) -> Extender | None:
    for extender in extenders:
        if extender.bind_verb and extender.manages(pod):
            return extender
    return None
