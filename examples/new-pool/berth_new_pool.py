"""PreferNewPool: for a while after a node pool is added, new pods prefer its nodes."""

from workers.plugins import MAX_SCORE, Args, NodeInfo, Objects, Plugin, Pod, Score


class NewPoolArgs(Args, frozen=True):
    pool_label: str = "pool"
    new_for_hours: float = 24


class PreferNewPool(Score[str]):
    reads_usage = False

    def __init__(self, args: NewPoolArgs) -> None:
        super().__init__(args)
        self._version = -1
        self._newest: tuple[float, str] | None = None

    def prepare(self, pod: Pod, cluster: Objects) -> str | None:
        """On the leader, for each pod: the name of the pool to prefer."""
        if self._version != cluster.node_version:
            self._version, self._newest = cluster.node_version, self._find_newest(cluster)
        if self._newest is None:
            return None
        added, pool = self._newest
        return pool if pod.created - added < self.args.new_for_hours * 3600 else None

    def _find_newest(self, cluster: Objects) -> tuple[float, str] | None:
        """A pool is as old as its oldest node, so growing an old pool does not renew it."""
        added: dict[str, float] = {}
        for node in cluster.nodes():
            if pool := node.labels.get(self.args.pool_label):
                added[pool] = min(node.created, added.get(pool, node.created))
        return max(((time, pool) for pool, time in added.items()), default=None)

    def score_node(self, input: str, info: NodeInfo) -> int:
        """On the workers, once for each node and input."""
        return MAX_SCORE if info.node.labels.get(self.args.pool_label) == input else 0


PLUGIN = Plugin("PreferNewPool", score=PreferNewPool, args=NewPoolArgs)
