"""JupyterHub's KubeSpawner, an outside controller that creates pods and follows them."""

import asyncio
import sys
from unittest.mock import Mock

from tests.deploy.chart import ROOT, run
from tests.kubelets import images

REQUIREMENT = "jupyterhub-kubespawner==7.0.0"
# A folder of its own, so that its libraries never meet Berth's pins.
PACKAGES = images.HOME / REQUIREMENT.replace("==", "-")


def download():
    if not (complete := PACKAGES / ".complete").exists():
        print(f"Installing {REQUIREMENT}.", flush=True)
        flags = ["--upgrade", "--no-compile", f"--target={PACKAGES}"]
        run(sys.executable, "-m", "pip", "install", *flags, REQUIREMENT)
        complete.touch()


def spawn(kubeconfig, *users):
    """Starts a server for each user, and returns their URLs."""
    env = {"PYTHONPATH": str(PACKAGES), "KUBECONFIG": str(kubeconfig)}
    return run(sys.executable, "-m", __name__, *users, env=env, cwd=ROOT).split()


async def _start(name):
    from jupyterhub.objects import Hub, Server
    from kubespawner import KubeSpawner

    # What the hub would take from its database.
    user = Mock(id=1, escaped_name=name, url=f"/user/{name}/", server=Server(), spawners={})
    user.name = name
    spawner = KubeSpawner(
        user=user,
        hub=Hub(),
        api_token="unused",
        oauth_client_id="unused",
        namespace="default",
        scheduler_name="berth",
        image=images.BUSYBOX,
        cmd=["sh", "-c", 'echo "$JUPYTERHUB_USER" >/tmp/index.html; exec httpd -f -p 8888 -h /tmp'],
        mem_guarantee="16M",
        delete_grace_period=0,
        start_timeout=180,
    )
    print(await spawner.start())


async def _start_all(names):
    for name in names:
        await _start(name)


if __name__ == "__main__":
    asyncio.run(_start_all(sys.argv[1:]))
