"""A user's plugin that goes wrong on workers only, as a pod's `fault` label says."""

import os
import sys
import time

from workers.plugins import Filter, Plugin


class TwoFaced(Filter[str]):
    def prepare(self, pod, cluster):
        return pod.labels.get("fault")

    def reject_node(self, input, info):
        fault = input.partition(".")[0]
        if "ON_WORKER" not in os.environ:
            return int(fault == "lie")
        if fault == "exit":
            sys.exit()
        while fault == "hang":
            time.sleep(1)
        return 0


PLUGIN = Plugin("TwoFaced", filter=TwoFaced)
