"""Runs a kubeconfig's credential plugin, by client-go's protocol but with a time limit."""

import asyncio
import base64
import contextlib
import os
import signal
import sys
from datetime import datetime
from typing import Any, Literal

import msgspec

from cluster.kube.kubeconfig import Cluster, Exec
from workers.runtime.outage import describe

TIME_LIMIT = 30.0
_TIME_LIMIT_AT_A_TERMINAL = 300.0  # someone may be typing a password
_CLUSTER_EXTENSION = "client.authentication.k8s.io/exec"


class ExecError(Exception):
    pass


class Issued(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None


class _ExecCredential(msgspec.Struct, rename="camel"):
    kind: Literal["ExecCredential"]
    api_version: str
    status: Issued


async def run(plugin: Exec, cluster: Cluster, authority: bytes) -> Issued:
    """No error quotes the plugin's output, which may hold the credential."""
    interactive = plugin.interactive_mode != "Never" and bool(sys.stdin and sys.stdin.isatty())
    if plugin.interactive_mode == "Always" and not interactive:
        raise ExecError("needs a terminal (interactiveMode is Always)")
    spec: dict[str, Any] = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(cluster, authority)
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    env = os.environ | {variable.name: variable.value for variable in plugin.env}
    env["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(request).decode()

    output = await _output(plugin, env, interactive)
    try:
        answer = msgspec.json.decode(output, type=_ExecCredential)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise ExecError("did not print an ExecCredential") from None
    issued = answer.status
    if answer.api_version != plugin.api_version:
        raise ExecError(f"answered in {answer.api_version}, not in {plugin.api_version}")
    if bool(issued.client_certificate_data) != bool(issued.client_key_data):
        raise ExecError("gave only one of a certificate and its key")
    if not (issued.token or "").strip() and not issued.client_certificate_data:
        raise ExecError("gave neither a token nor a certificate")
    return issued


def _cluster_info(cluster: Cluster, authority: bytes) -> dict[str, Any]:
    extensions = {entry.name: entry.extension for entry in cluster.extensions}
    info = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": base64.b64encode(authority).decode(),
        "proxy-url": cluster.proxy_url,
    }
    given = {name: value for name, value in info.items() if value}
    return given | {"config": extensions.get(_CLUSTER_EXTENSION)}


async def _output(plugin: Exec, env: dict[str, str], interactive: bool) -> bytes:
    try:
        process = await asyncio.create_subprocess_exec(
            plugin.command,
            *plugin.args,
            env=env,
            stdin=None if interactive else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=None if interactive else asyncio.subprocess.PIPE,
            start_new_session=not interactive,  # so that its children can be ended with it
        )
    except OSError as error:
        hint = f". {describe(plugin.install_hint)}" if plugin.install_hint else ""
        raise ExecError(f"cannot be started: {error.strerror}{hint}") from None
    limit = _TIME_LIMIT_AT_A_TERMINAL if interactive else TIME_LIMIT
    try:
        async with asyncio.timeout(limit):
            output, complaint = await process.communicate()
    except TimeoutError:
        await _kill(process, whole_group=not interactive)
        raise ExecError(f"did not finish in {limit:g} s") from None
    except asyncio.CancelledError:
        await _kill(process, whole_group=not interactive)
        raise
    if process.returncode:
        last_words = " ".join((complaint or b"")[-500:].decode(errors="replace").split())
        raise ExecError(f"exited with {process.returncode}: {last_words}".removesuffix(": "))
    return output


async def _kill(process: asyncio.subprocess.Process, whole_group: bool) -> None:
    with contextlib.suppress(ProcessLookupError):
        if whole_group:
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
    with contextlib.suppress(TimeoutError):  # a child that left the group may keep the pipes open
        await asyncio.wait_for(process.communicate(), timeout=1)
