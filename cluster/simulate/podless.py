"""The kinds that are known to make no pods and change none. Any other kind might."""

from cluster.simulate import schema

# By API group. None stands for all of a group's kinds.
_CUSTOM: dict[str, tuple[str, ...] | None] = {
    "cert-manager.io": None,
    "cilium.io": ("CiliumNetworkPolicy", "CiliumClusterwideNetworkPolicy"),
    "cloud.google.com": ("BackendConfig",),
    "external-secrets.io": None,
    "bitnami.com": ("SealedSecret",),
    "gateway.networking.k8s.io": (
        "HTTPRoute", "GRPCRoute", "TCPRoute", "TLSRoute", "UDPRoute", "ReferenceGrant",
    ),
    "kueue.x-k8s.io": ("ClusterQueue", "LocalQueue", "ResourceFlavor", "Topology"),
    "monitoring.coreos.com": (
        "ServiceMonitor", "PodMonitor", "Probe", "PrometheusRule", "ScrapeConfig",
        "AlertmanagerConfig",
    ),
    "networking.gke.io": ("ManagedCertificate", "FrontendConfig"),
    "networking.istio.io": None,
    "route.openshift.io": None,
    "scheduling.run.ai": ("PodGroup", "Queue"),
    "scheduling.volcano.sh": ("PodGroup", "Queue"),
    "scheduling.x-k8s.io": ("PodGroup", "ElasticQuota"),
    "secrets-store.csi.x-k8s.io": None,
    "security.istio.io": None,
    "snapshot.storage.k8s.io": None,
    "traefik.io": None,
}  # fmt: skip


def is_podless(kind: str, group: str) -> bool:
    """For a kind that is not simulated."""
    if group in _CUSTOM:
        return (kinds := _CUSTOM[group]) is None or kind in kinds
    return ("." not in group or group.endswith(".k8s.io")) and schema.is_builtin(kind)
