"""SchedulingGates: a pod is not tried while it has any."""

from workers.model import Pod
from workers.plugins import Cluster, Plugin, PreEnqueue


class SchedulingGates(PreEnqueue):
    woken_by = ()

    def pre_enqueue(self, pod: Pod, cluster: Cluster) -> str | None:
        return "waiting for its scheduling gates to be removed" if pod.gated else None


PLUGIN = Plugin("SchedulingGates", pre_enqueue=SchedulingGates)
