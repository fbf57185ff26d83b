"""Flags that several commands share, and the way every command reports bad input."""

from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer


def option(flag: str, help: str, **settings: Any) -> Any:
    """A flag with its variable: `--lock-ttl` is also `BERTH_LOCK_TTL`."""
    name = flag.split("/")[0].removeprefix("--")
    envvar = "BERTH_" + name.replace("-", "_").upper()
    return typer.Option(flag, help=help, envvar=envvar, **settings)


def fail(message: str, code: int = 2) -> NoReturn:
    """End with one line on standard error: 2 for bad input, 1 for anything else."""
    typer.echo(f"berth: {message}", err=True)
    raise typer.Exit(code)


Kubeconfig = Annotated[
    Path | None,
    option("--kubeconfig", "Default: $KUBECONFIG, the pod's service account, or ~/.kube/config."),
]
RedisUrl = Annotated[
    str, option("--redis", "A redis://, rediss://, sentinel:// or sentinels:// URL.", metavar="URL")
]
SchedulerName = Annotated[
    str, option("--scheduler-name", "Names the installation: its lock, queues and Lease.")
]
LeaseNamespace = Annotated[str, option("--lease-namespace", "Where the installation's Lease is.")]
ConfigFile = Annotated[Path | None, option("--config", "A KubeSchedulerConfiguration (v1) file.")]
ServiceName = Annotated[
    str, option("--service-name", "The replicas' OTEL_SERVICE_NAME, if they have one.")
]
JaegerQueryUrl = Annotated[
    str,
    option("--jaeger-query-url", "Where to read Jaeger, if not at --jaeger-url.", metavar="URL"),
]
Json = Annotated[bool, option("--json", "Print JSON.")]
