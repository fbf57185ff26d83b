"""The two one-off steps of compose.yaml: making credentials, and granting Berth its roles."""

import os
from pathlib import Path

import typer

from cluster.lab.sandbox import roles
from cluster.lab.sandbox.api import Api, ApiError
from cluster.lab.sandbox.credentials import Credentials
from cluster.lab.sandbox.waiting import wait_until

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def credentials(
    pki: Path,
    account: Path,
    host_kubeconfig: Path,
    server: str = "https://kube-apiserver:6443",
    host_server: str = "https://127.0.0.1:16443",
) -> None:
    """Fill the control plane's volume and the replicas', and write a kubeconfig for the host."""
    made = Credentials(pki, dns_names=["kube-apiserver"])
    # Containers of Berth's image run as a user of their own.
    made.write_kubeconfig(pki / "kubeconfig", server).chmod(0o644)
    made.write_kubeconfig(account / "kubeconfig", server, made.replica_token).chmod(0o644)
    owner = host_kubeconfig.parent.stat()
    os.chown(made.write_kubeconfig(host_kubeconfig, host_server), owner.st_uid, owner.st_gid)


@app.command()
def grant(kubeconfig: Path) -> None:
    """Wait for the API server, and give the replicas' account the Helm chart's roles."""
    api = Api.from_kubeconfig(kubeconfig)
    wait_until(
        lambda: api.request("GET", "/readyz"),
        "the API server",
        timeout=300,
        interval=0.5,
        ignore=(OSError, ApiError),
    )
    roles.install(api, "berth")


if __name__ == "__main__":
    app()
