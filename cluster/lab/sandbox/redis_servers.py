"""A real Redis: one server, or three under three Sentinels. None of them saves its data."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from cluster.lab.sandbox import binaries
from cluster.lab.sandbox.processes import HOST, Process, Supervisor, free_port
from cluster.lab.sandbox.waiting import wait_until

MASTER_NAME = "berth"
UNAVAILABLE = (redis.RedisError, OSError)


class RedisServers:
    """`servers` and `sentinels` map ports to processes."""

    def __init__(
        self, supervisor: Supervisor, directory: Path, sentinel: bool, args: Sequence[str] = ()
    ) -> None:
        self._supervisor = supervisor
        self._directory = directory
        self._clients: dict[int, redis.Redis] = {}
        self.servers: dict[int, Process] = {}
        self.sentinels: dict[int, Process] = {}
        first = self._start_server(args)
        if sentinel:
            for _ in range(2):
                self._start_server(args, master=first)
            wait_until(lambda: self._replicates(first), "Redis to replicate", ignore=UNAVAILABLE)
            for _ in range(3):
                self._start_sentinel(first)

    def _home(self, port: int) -> Path:
        home = self._directory / f"redis-{port}"
        home.mkdir(parents=True, exist_ok=True)
        return home

    def _start_server(self, args: Sequence[str], master: int | None = None) -> int:
        port = free_port()
        # Sentinel records a server's role in its file, so it keeps that role across a restart.
        config = self._home(port) / "redis.conf"
        config.write_text(
            f'bind {HOST}\nport {port}\ndir "{config.parent}"\nsave ""\n'
            "repl-diskless-sync-delay 0\nrepl-diskless-load swapdb\n"
            + (f"replicaof {HOST} {master}\n" if master else "")
        )
        command = [str(binaries.find("redis-server")), str(config), *args]
        self.servers[port] = self._supervisor.spawn(f"redis-{port}", command)
        return port

    def _start_sentinel(self, master: int) -> None:
        port = free_port()
        config = self._home(port) / "sentinel.conf"
        config.write_text(
            f'bind {HOST}\nport {port}\ndir "{config.parent}"\n'
            f"sentinel monitor {MASTER_NAME} {HOST} {master} 2\n"
            f"sentinel down-after-milliseconds {MASTER_NAME} 1000\n"
            f"sentinel failover-timeout {MASTER_NAME} 2000\n"
            f"sentinel parallel-syncs {MASTER_NAME} 2\n"
        )
        command = [binaries.find("redis-sentinel"), config]
        self.sentinels[port] = self._supervisor.spawn(f"sentinel-{port}", command)

    @property
    def url(self) -> str:
        return self.url_through({})

    def url_through(self, proxies: dict[int, int]) -> str:
        """The URL with each port in `proxies` replaced by its value."""
        hosts = ",".join(f"{HOST}:{proxies.get(p, p)}" for p in self.sentinels or self.servers)
        return f"sentinel://{hosts}/{MASTER_NAME}" if self.sentinels else f"redis://{hosts}"

    def client(self, port: int | None = None) -> redis.Redis:
        """A client of the current master, or of the given port. It never retries."""
        port = port or self.master_port()
        if port not in self._clients:
            self._clients[port] = redis.Redis(
                HOST, port, socket_timeout=5, retry=Retry(NoBackoff(), 0), protocol=2
            )
        return self._clients[port]

    def master_port(self) -> int:
        """The master according to most Sentinels, alive or not."""
        votes = Counter[int]()
        for port in self.sentinels:
            with contextlib.suppress(*UNAVAILABLE):
                votes[int(self._sentinel_view(port)["port"])] += 1
        return votes.most_common(1)[0][0] if votes else next(iter(self.servers))

    @property
    def master(self) -> Process:
        return self.servers[self.master_port()]

    def _sentinel_view(self, port: int) -> Any:
        return self.client(port).sentinel_master(MASTER_NAME, return_responses=True)

    def _replicates(self, master: int) -> bool:
        def follows(port: int) -> bool:
            info: Any = self.client(port).info("replication")
            return bool(info.get("master_port") == master and info["master_link_status"] == "up")

        return all(follows(port) for port in self.servers if port != master)

    def _can_fail_over(self) -> bool:
        master = self.master_port()
        return self._replicates(master) and all(
            (view["port"], view["flags"], view["num-other-sentinels"]) == (master, "master", 2)
            and view["num-slaves"] >= 2
            for view in map(self._sentinel_view, self.sentinels)
        )

    def wait_ready(self) -> None:
        """Until every server answers and, under Sentinel, a failover could succeed."""
        for port in self.servers:
            self._wait_answers(port)
        if self.sentinels:
            wait_until(
                self._can_fail_over, "the Sentinels to agree", interval=0.1, ignore=UNAVAILABLE
            )

    def _wait_answers(self, port: int) -> None:
        def answers() -> object:
            try:
                return self.client(port).ping()
            except redis.AuthenticationError:
                return True

        self.servers[port].wait_for(answers, ignore=UNAVAILABLE)

    def restart(self, port: int | None = None) -> None:
        """Kill a server, the master by default, and bring it back empty on the same port."""
        port = port or self.master_port()
        self.servers[port].restart()
        self._wait_answers(port)

    def hand_over(self, master: int, replica: int) -> None:
        """Swap their roles with FAILOVER, which loses no write and closes no idle connection."""

        def role(port: int) -> tuple[str, str]:
            info: Any = self.client(port).info("replication")
            return info["role"], info["master_failover_state"]

        def accepted() -> object:  # it is refused until the replica is in step
            return self.client(master).execute_command("FAILOVER", "TO", HOST, replica)  # type: ignore[no-untyped-call]

        wait_until(accepted, "Redis to begin a FAILOVER", ignore=UNAVAILABLE)
        wait_until(
            lambda: role(master) == ("slave", "no-failover"),
            "Redis to finish a FAILOVER",
            interval=0.01,
            ignore=UNAVAILABLE,
        )

    def rejoin(self, port: int) -> None:
        """Bring back a master that Sentinel replaced, without its slow discovery of the fact."""
        master = self.master_port()
        with (self._home(port) / "redis.conf").open("a") as config:
            config.write(f"\nreplicaof {HOST} {master}\n")
        self.restart(port)

    def close(self) -> None:
        for client in self._clients.values():
            client.close()
