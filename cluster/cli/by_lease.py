"""What `berth status` and `berth step-down` can learn and do through the Lease alone."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from pathlib import Path

from cluster.coordination.commit_log import CannotLead, Stored, Unconfirmed
from cluster.kube.client import ApiClient
from cluster.kube.credentials import Credentials, CredentialsError
from cluster.kube.lease import LeaseStore

LOOK_EVERY = 0.1


class NoLease(Exception):
    """The API server cannot be asked, or the Lease cannot be understood."""


@contextlib.asynccontextmanager
async def opened(kubeconfig: Path | None, namespace: str, name: str) -> AsyncIterator[LeaseStore]:
    try:
        async with ApiClient(Credentials(kubeconfig)) as client:
            yield LeaseStore(client, namespace, name, "", timeout=3)
    except (CredentialsError, Unconfirmed, CannotLead) as error:
        raise NoLease(str(error)) from error


async def renewed(lease: LeaseStore, first: Stored | None) -> Stored | None:
    """The Lease after its next renewal, if one comes in time. No two clocks are compared."""
    deadline = time.monotonic() + (first.notice.duration if first and first.notice else 0)
    while first and time.monotonic() < deadline:
        await asyncio.sleep(LOOK_EVERY)
        stored = await lease.read()
        if stored and stored.resource_version != first.resource_version:
            return stored if stored.notice and not stored.notice.released else None
    return None
