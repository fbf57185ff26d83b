"""A filter so slow that a batch of several pods is not placed in one cycle."""

import time

from workers.plugins import Filter, Plugin


class Slow(Filter[str]):
    def prepare(self, pod, cluster):
        return pod.labels.get("slow")

    def reject_node(self, input, info):
        time.sleep(0.15)
        return False


PLUGIN = Plugin("Slow", filter=Slow)
