"""A user's plugin with a bug, which pods set off by a label."""

from workers.plugins import Filter, Plugin


class Faulty(Filter[str]):
    def prepare(self, pod, cluster):
        if pod.labels.get("fault") == "prepare":
            raise KeyError("a bug in prepare")
        return pod.labels.get("fault")

    def reject_node(self, input, info):
        raise ZeroDivisionError(f"a bug in {input}")


PLUGIN = Plugin("Faulty", filter=Faulty)
