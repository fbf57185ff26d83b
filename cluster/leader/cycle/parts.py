"""What a term's cycle works with, put together."""

import time

from cluster.coordination.commit_log import CommitLog
from cluster.extenders.objects import WholeObjects
from cluster.extenders.verbs import Extenders
from cluster.leader.binding.binder import Binder
from cluster.leader.binding.claims import ClaimWrites
from cluster.leader.binding.evictor import Evictor
from cluster.leader.binding.fencer import PodFencer
from cluster.leader.binding.groups import Groups
from cluster.leader.binding.mover import Mover
from cluster.leader.binding.preemptions import Preemptions
from cluster.leader.binding.turns import Turns
from cluster.leader.binding.waits import Waits
from cluster.leader.binding.window import Window
from cluster.leader.cycle.intake import Intake
from cluster.leader.cycle.questions import Questions
from cluster.leader.cycle.stores import Stores
from cluster.leader.reporting.conditions import Conditions
from cluster.leader.reporting.reporter import Reporter
from cluster.leader.scope import Scope
from cluster.leader.services import Services
from cluster.queue.driver import Driver
from cluster.queue.history import Backoff
from cluster.queue.stages import Reason
from cluster.queue.units import Move


class Parts:
    def __init__(
        self, services: Services, token: str, log: CommitLog, fencer: PodFencer, scope: Scope
    ) -> None:
        settings, config, engine = (
            services.settings,
            services.settings.config,
            services.cache.engine,
        )
        self.log, self.fencer = log, fencer
        backoff = Backoff(config.initial_backoff, config.max_backoff, settings.early_retry)
        self.queue = Driver(engine, backoff, time.time)
        self.stores = store = Stores(services, token)
        conditions = Conditions(services, scope)
        self.reporter = Reporter(services, log, conditions, store.record)
        self.window = Window(log, settings.max_intents)
        objects = WholeObjects(services.client, engine)
        self.extenders = Extenders(config.extenders, objects, services.metrics)
        self.questions = Questions(services, self.queue, self.extenders, scope)
        self.intake = Intake(services, log, self.window, self.queue, store)
        self.binder = Binder(services, log, self.window, fencer, self.extenders, scope)
        self.waits = Waits(services, self.queue.units, self.reporter, conditions, scope)
        self.claims = ClaimWrites(services, log, self.waits, scope)
        evictor = Evictor(services, conditions, scope)
        self.preemptions = Preemptions(services, log, evictor, self.waits, scope)
        self.mover = Mover(services, log, scope)
        self.turns = Turns(services, log)
        self.groups = Groups(services, log, evictor, scope)
        self.queue.lanes.limits += (self.window, self.questions)
        self.queue.listen(self._end_wait, Reason.GATED, Reason.FAILED, Reason.LEFT)
        self.queue.listen(self._forget_evictions, Reason.GATED, Reason.LEFT, Reason.BOUND)
        self.reporter.follow(self.queue)

    def _end_wait(self, move: Move) -> None:
        self.waits.drop(move.entry.head.uid)

    def _forget_evictions(self, move: Move) -> None:
        self.preemptions.forget(move.entry.head.uid)
