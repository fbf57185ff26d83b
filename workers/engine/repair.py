"""No decision is acted on that was made while the state may have been half changed."""

from collections.abc import Callable, Iterator

from workers.engine.decisions import Decision, Failed
from workers.engine.state import EngineState


def guarded(
    state: EngineState, transactions: Iterator[list[Decision]], give_up: Callable[[Failed], None]
) -> Iterator[list[Decision]]:
    """Fails each transaction that damaged the state, and rebuilds before the next.

    Its pods count as having overrun. A rebuild takes about as long as that, so they too must be
    set aside, or a pod that sets off a bug every time would hold up all the others.
    """
    while True:
        with state.transaction() as damage:
            decisions = next(transactions, None)
        if decisions is None:
            return
        if damage:
            failures = [Failed(each.pod, damage[0], overran=True) for each in decisions]
            for failure in failures:
                give_up(failure)
            decisions = list(failures)
        yield decisions
