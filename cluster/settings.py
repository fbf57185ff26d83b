"""What a replica was started with."""

from dataclasses import dataclass

from workers.engine import SchedulerConfig
from workers.redis_address import RedisAddress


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
    early_retry: bool = True
    force: bool = False
    jaeger_url: str = ""

    def __post_init__(self) -> None:
        if not 0.5 <= self.lock_ttl <= 300:
            raise SettingsError(
                "--lock-ttl must be 0.5 to 300 seconds; a shorter lock expires between renewals"
            )
        if not 0.01 <= self.worker_timeout <= 30:
            raise SettingsError("--worker-timeout must be 0.01 to 30 seconds")
        if not 1 <= self.max_intents <= 1000:
            raise SettingsError("--max-intents must be 1 to 1000, to fit in the Lease")
        if not 1 <= self.batch_size <= 1000:
            raise SettingsError("--batch-size must be 1 to 1000")
