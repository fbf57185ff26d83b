"""Reading the flags that `run`, `worker`, `status` and `step-down` have in common."""

import os
import re
import socket
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cluster.cli.options import fail, option
from cluster.observe.logs import LogFormat, LogLevel
from workers import config
from workers.engine import default_config
from workers.redis.address import AddressError, RedisAddress
from workers.redis.keys import Keys

Id = Annotated[str, option("--id", "This process's name. Default: the host's name and its PID.")]
LogFormatOption = Annotated[LogFormat, option("--log-format", "How log lines are written.")]
LogLevelOption = Annotated[LogLevel, option("--log-level", "The least important level logged.")]

_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"


def redis_address(url: str) -> RedisAddress:
    try:
        # For a static pod, which has no Secrets, and whose variables the API shows to all.
        if url.startswith("file:"):
            url = Path(url.removeprefix("file:")).read_text(errors="replace")
        address = RedisAddress.parse(url)
    except OSError as error:
        fail(f"cannot read the Redis URL from {error.filename}: {error.strerror}")
    except AddressError as error:
        fail(str(error))
    # No flag for it: anyone on the node can read a process's arguments.
    return replace(address, password=os.environ.get("BERTH_REDIS_PASSWORD") or address.password)


def keys(scheduler_name: str) -> Keys:
    if len(scheduler_name) > 63 or not re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", scheduler_name):
        fail(
            f"--scheduler-name must be a DNS name of at most 63 characters, not {scheduler_name!r}"
        )
    return Keys(scheduler_name)


def namespace(name: str) -> str:
    if len(name) > 63 or not re.fullmatch(_LABEL, name):
        fail(f"--lease-namespace must be a namespace's name, not {name!r}")
    return name


def identity(given: str) -> str:
    if len(given) > 253 or not given.isprintable():
        fail("--id must be printable text of at most 253 characters")
    return given or f"{socket.gethostname()}-{os.getpid()}"


def configuration(path: Path | None, scheduler_name: str) -> config.Loaded:
    if path is None:
        return config.Loaded(default_config(scheduler_name), [], "")
    try:
        return config.load(path, scheduler_name)
    except config.ConfigError as error:
        fail(str(error))


def plugin_collections(loaded: config.Loaded) -> list[str]:
    """The paths of the kinds that the configuration watches beyond the default's."""
    built_in = default_config("berth").kinds
    return [kind.path for name, kind in loaded.config.kinds.items() if name not in built_in]


def listener(flag: str, address: str, default_port: int = 0) -> socket.socket:
    """Listen at HOST:PORT. With none given, on loopback: the default port, or else a free one."""
    if not address:
        try:
            return socket.create_server(("127.0.0.1", default_port))
        except OSError:
            return socket.create_server(("127.0.0.1", 0))
    host, colon, port = address.rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 65536):
        fail(f"{flag} must be HOST:PORT, not {address!r}")
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    both = host == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server((host, int(port)), family=family, dualstack_ipv6=both)
    except OSError as error:
        fail(f"cannot listen on {address} ({flag}): {error.strerror}")
