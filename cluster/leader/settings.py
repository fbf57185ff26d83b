"""What a replica was started with."""

from dataclasses import dataclass
from functools import cached_property

from cluster.coordination.view import PROFILES
from workers.engine import SchedulerConfig
from workers.redis.address import RedisAddress


class SettingsError(ValueError):
    pass


@dataclass(frozen=True, kw_only=True)
class Settings:
    id: str
    scheduler_name: str
    redis: RedisAddress
    config: SchedulerConfig
    config_text: str = ""
    lease_namespace: str = "kube-system"
    lock_ttl: float = 2.0
    batch_size: int = 128
    max_intents: int = 256
    worker_timeout: float = 0.5
    stall_after: float = 10.0
    pod_timeout: float = 0.75
    early_retry: bool = True
    force: bool = False
    jaeger_url: str = ""
    jaeger_query_url: str = ""

    def __post_init__(self) -> None:
        if not 0.5 <= self.lock_ttl <= 300:
            raise SettingsError(
                "--lock-ttl must be 0.5 to 300 seconds; a shorter lock expires between renewals"
            )
        if not 0.01 <= self.worker_timeout <= 30:
            raise SettingsError("--worker-timeout must be 0.01 to 30 seconds")
        if not 0.05 <= self.pod_timeout <= 60:
            raise SettingsError("--pod-timeout must be 0.05 to 60 seconds")
        if not 1 <= self.stall_after <= 3600:
            raise SettingsError("--stall-after must be 1 to 3600 seconds")
        if not 1 <= self.max_intents <= 1000:
            raise SettingsError("--max-intents must be 1 to 1000, to fit in the Lease")
        if not 1 <= self.batch_size <= 1000:
            raise SettingsError("--batch-size must be 1 to 1000")

    @cached_property
    def shared(self) -> dict[str, str]:
        """What all replicas should agree on, or a change of leader changes what Berth does."""
        config = self.config
        plugins = sorted(f"{name} {version}" for name, version in config.external_plugins.items())
        return {
            PROFILES: config.fingerprint,
            "plugin versions": ", ".join(plugins),
            "extenders": ", ".join(extender.url_prefix for extender in config.extenders),
            "backoff": f"{config.initial_backoff:g} to {config.max_backoff:g} s",
            "--tie-break": config.tie_break,
            "--lease-namespace": self.lease_namespace,
            "--lock-ttl": f"{self.lock_ttl:g}",
        }
