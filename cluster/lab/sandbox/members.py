"""Berth's own processes in a sandbox: replicas and workers, seen from outside."""

import sys
from collections.abc import Mapping
from functools import cached_property
from typing import Self

import urllib3
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from cluster.lab.sandbox.processes import Command, Process, Supervisor

# -P keeps a directory named `cluster` in the working directory from shadowing the package.
BERTH = (sys.executable, "-P", "-m", "cluster")


def http_get(url: str, timeout: float = 10) -> urllib3.BaseHTTPResponse:
    """Any status is returned; no answer raises ConnectionError."""
    try:
        with urllib3.PoolManager(retries=False, timeout=timeout) as pool:
            return pool.request("GET", url)
    except urllib3.exceptions.HTTPError as error:
        raise ConnectionError(f"no answer from {url}: {error}") from error


class Metrics:
    """One scrape of `/metrics`."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def samples(self) -> list[Sample]:
        return self.named("")

    def named(self, prefix: str) -> list[Sample]:
        """Only these are parsed. With a thousand queues, all would take a second of a run's CPU."""
        lines = (line for line in self.text.splitlines() if line.startswith(prefix))
        families = text_string_to_metric_families("\n".join(lines))
        return [sample for family in families for sample in family.samples]

    def __contains__(self, name: str) -> bool:
        return any(sample.name == name for sample in self.named(name))

    def value(self, name: str, /, **labels: str) -> float:
        """The sum of the series that have these labels; 0 if there is none."""
        return sum(
            sample.value
            for sample in self.named(name)
            if sample.name == name and labels.items() <= sample.labels.items()
        )


class Member(Process):
    """A replica or a worker. `url` serves its probes and metrics, `ui_url` a replica's page."""

    def __init__(
        self,
        owner: Supervisor,
        id: str,
        command: Command,
        env: Mapping[str, str],
        listen: str,
        ui_listen: str | None = None,
    ) -> None:
        super().__init__(owner, id, command, env)
        self.id = id
        self.url = f"http://{listen}"
        self.ui_url = ui_listen and f"http://{ui_listen}"

    def get(self, path: str, timeout: float = 10) -> urllib3.BaseHTTPResponse:
        return http_get(self.url + path, timeout)

    def metrics(self) -> Metrics:
        return Metrics(self.get("/metrics").data.decode())

    def is_ready(self) -> bool:
        try:
            return self.get("/readyz" if self.ui_url else "/healthz", timeout=2).status == 200
        except ConnectionError:
            return False

    def wait_ready(self, timeout: float = 120) -> Self:
        self.wait_for(self.is_ready, timeout)
        return self
