"""The names of everything an installation keeps in Redis."""

FORMAT = 1


class Keys:
    def __init__(self, scheduler_name: str) -> None:
        # The braces are a hash tag: every key of a script shares one slot.
        self.prefix = prefix = f"berth:{{{scheduler_name}}}:v{FORMAT}:"

        self.lock = prefix + "lock"
        self.epoch = prefix + "epoch"
        self.cluster = prefix + "cluster"
        self.replicas = prefix + "replicas"
        self.workers = prefix + "workers"

        self.active = prefix + "active"
        self.backoff = prefix + "backoff"
        self.early = prefix + "early"
        self.unschedulable = prefix + "unschedulable"
        self.inflight = prefix + "inflight"
        self.pods = prefix + "pods"
        self.sequence = prefix + "sequence"
        self.decisions = prefix + "decisions"
        self.decision_times = prefix + "decision-times"

        # Channels
        self.election = prefix + "election"
        self.alive = prefix + "alive:"

    def tasks(self, incarnation: str) -> str:
        """One worker process's Celery queue."""
        return f"{self.prefix}tasks:{incarnation}"

    def replies(self, token: str) -> str:
        """Where workers answer one leader's term."""
        return f"{self.prefix}replies:{token}"
