"""A trickle of pods during a fault: are they bound again, rightly, and after how long a pause?"""

import itertools
import time
from contextlib import contextmanager

from cluster.lab.audit import Audit
from cluster.lab.chaos.installation.api import Client
from cluster.lab.chaos.installation.probes import Probes


class Pulse:
    def __init__(self, cluster, audit):
        self._cluster, self._audit = cluster, audit

    def wait(self, binds=20):
        """For that many more."""
        now = time.time()
        self._cluster.wait(lambda: len(self._times_after(now)) >= binds, "pods to be bound")

    def longest_pause(self, since):
        times = [since, *self._times_after(since)]
        return max(later - earlier for earlier, later in itertools.pairwise(times))

    def _times_after(self, moment):
        return sorted(bind.at for bind in self._audit.binds() if bind.at > moment)


@contextmanager
def running(cluster):
    probes = Probes(Client(cluster.kubeconfig), "berth", ())
    with Audit(cluster.kubeconfig) as audit, probes.installed():
        with probes.running():
            pulse = Pulse(cluster, audit)
            pulse.wait()
            yield pulse
        assert not audit.finish().violations
