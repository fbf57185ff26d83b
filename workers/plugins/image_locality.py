"""ImageLocality: prefers nodes that have the pod's images, the more so the more common they are."""

import numpy as np

from workers.model import Pod, kubernetes_minor
from workers.model.base import Value
from workers.model.version import IMAGE_VOLUME_LOCALITY, IMAGE_VOLUMES_RAISE_THRESHOLD
from workers.plugins import MAX_SCORE, Cluster, Ints, NodeInfo, NodeTable, Plugin, Rows, Score

_LOW = 23 * 2**20
_HIGH_PER_CONTAINER = 1000 * 2**20


class Images(Value, frozen=True):
    shares: tuple[tuple[str, float], ...]
    """Each image that some node has, with the share of all nodes that have it."""
    containers: int
    """From 1.37, each image volume counts as one."""


class ImageLocality(Score[Images]):
    woken_by = ()
    reads_usage = False

    def prepare(self, pod: Pod, cluster: Cluster) -> Images | None:
        counts, images = cluster.image_counts, pod.spec.images
        containers = len(images)
        if pod.spec.volume_images and (minor := kubernetes_minor(cluster)) >= IMAGE_VOLUME_LOCALITY:
            images += pod.spec.volume_images
            if minor >= IMAGE_VOLUMES_RAISE_THRESHOLD:
                containers = len(images)
        shares = [(name, counts[name] / cluster.table.count) for name in images if name in counts]
        return Images(tuple(shares), containers) if shares and containers else None

    def score_node(self, input: Images, info: NodeInfo) -> int:
        total = sum(int(info.node.images.get(name, 0) * share) for name, share in input.shares)
        high = _HIGH_PER_CONTAINER * input.containers
        return MAX_SCORE * (min(max(total, _LOW), high) - _LOW) // (high - _LOW)

    def score(self, input: Images, table: NodeTable, rows: Rows) -> Ints:
        total = np.zeros(len(rows), np.int64)
        for name, share in input.shares:
            total += (table.image_size(name).take(rows) * share).astype(np.int64)
        high = _HIGH_PER_CONTAINER * input.containers
        total.clip(_LOW, high, out=total)
        return MAX_SCORE * (total - _LOW) // (high - _LOW)


PLUGIN = Plugin("ImageLocality", score=ImageLocality)
