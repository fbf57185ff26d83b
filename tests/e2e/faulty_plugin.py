"""A user's plugin with bugs, which pods set off by a label, and with groups."""

import sys
import time

from workers.plugins import Filter, Group, Plugin, PodGroup


class Faulty(Filter[str]):
    def prepare(self, pod, cluster):
        if pod.labels.get("fault") == "prepare":
            raise KeyError("a bug in prepare")
        if pod.labels.get("fault") == "hang":
            time.sleep(600)
        return pod.labels.get("fault")

    def reject_node(self, input, info):
        if input == "exit":
            sys.exit("a bug in exit")
        raise ZeroDivisionError(f"a bug in {input}")


class Together(Group):
    def group_of(self, pod, cluster):
        if name := pod.labels.get("together"):
            pods = cluster.records("Pod").values()
            members = [other for other in pods if other.labels.get("together") == name]
            return PodGroup(name, members, int(pod.labels["size"]))
        return None


PLUGIN = Plugin("Faulty", filter=Faulty, group=Together)
