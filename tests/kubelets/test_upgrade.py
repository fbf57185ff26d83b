"""From release 0.2's chart and code to the working tree's and back, by docs/upgrades.md."""

import time

from tests.deploy.chart import CHART, ROOT
from tests.kubelets import images, pulse
from tests.kubelets.release import Release

CLUSTER = {"count": 3}


def test_an_upgrade_and_its_rollback_keep_binding(cluster, capsys):
    release = Release(cluster)
    release.install(
        {"image": {"tag": images.RELEASE_TAG}}, images.RELEASE / CHART.relative_to(ROOT)
    )
    release.wait_whole()
    upgrade = [
        "upgrade",
        "berth",
        CHART,
        "--reset-then-reuse-values",
        f"--set=image.tag={images.TAG}",
    ]
    for command, tag in [(upgrade, images.TAG), (["rollback", "berth"], images.RELEASE_TAG)]:
        replaced = {pod["metadata"]["uid"] for pod in release.pods().values()}
        with pulse.running(cluster) as binds:
            began = time.time()
            release.helm(*command)
            release.wait_whole()
            binds.wait()
            with capsys.disabled():
                print(f"\n{command[0]}: the longest pause was {binds.longest_pause(began):.1f} s.")
        assert replaced.isdisjoint(pod["metadata"]["uid"] for pod in release.pods().values())
        (container,) = release.pods()[release.leader()]["spec"]["containers"]
        assert container["image"] == f"{images.BERTH}:{tag}"
        release.wait_workers_synced(2)
        cluster.run_a_pod()
