"""The two one-off steps of compose.yaml: making credentials, and waiting for the API server."""

import os
from pathlib import Path

import typer

from cluster.lab.sandbox.api import Api, ApiError
from cluster.lab.sandbox.credentials import Credentials
from cluster.lab.sandbox.waiting import wait_until

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def credentials(
    volume: Path,
    host_kubeconfig: Path,
    server: str = "https://kube-apiserver:6443",
    host_server: str = "https://127.0.0.1:16443",
) -> None:
    """Fill the containers' shared volume, and write a kubeconfig for the host."""
    made = Credentials(volume, dns_names=["kube-apiserver"])
    # Berth's containers run as a user of their own.
    made.write_kubeconfig(volume / "kubeconfig", server).chmod(0o644)
    owner = host_kubeconfig.parent.stat()
    os.chown(made.write_kubeconfig(host_kubeconfig, host_server), owner.st_uid, owner.st_gid)


@app.command()
def wait(kubeconfig: Path) -> None:
    """End once the API server is ready."""
    api = Api.from_kubeconfig(kubeconfig)
    wait_until(
        lambda: api.request("GET", "/readyz"),
        "the API server",
        timeout=300,
        interval=0.5,
        ignore=(OSError, ApiError),
    )


if __name__ == "__main__":
    app()
