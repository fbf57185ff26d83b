"""Tells when a refusal has put the rest of a batch out of order."""

from collections.abc import Sequence

from workers.engine.decisions import Decision, Failed, Gated, Unschedulable
from workers.engine.queue_order import COMMON_LANE
from workers.engine.state import EngineState
from workers.model import Pod

ENDS_IN_A_ROW = 4
"""Then a batch runs whole. Or one queue's refusals, at a cycle each, would hold up all others."""


class OrderCheck:
    """A QueueSort plugin orders a batch as if each unit in it were placed.

    So after a refusal, the later units of that lane stand further back than they should, and no
    other lane's unit may take room before the order is made anew.
    """

    def __init__(self, state: EngineState) -> None:
        self._state = state
        self._overcharged: set[str] = set()
        self._ends_in_a_row = 0
        self._has_ended = False

    def begin_batch(self) -> None:
        if not self._has_ended:
            self._ends_in_a_row = 0
        self._has_ended = False
        self._overcharged.clear()

    def end_early(self) -> None:
        self._has_ended = True
        self._ends_in_a_row += 1

    def note(self, decisions: Sequence[Decision]) -> None:
        refused = isinstance(decisions[0], Unschedulable | Failed | Gated)
        if refused and self._ends_in_a_row < ENDS_IN_A_ROW:
            lane = self._lane_of([each.pod for each in decisions])
            if lane != COMMON_LANE:
                self._overcharged.add(lane)

    def may_be_early(self, pods: Sequence[Pod]) -> bool:
        """Whether another lane's unit might go before this one, in an order made now."""
        return bool(self._overcharged) and self._overcharged != {self._lane_of(pods)}

    def _lane_of(self, pods: Sequence[Pod]) -> str:
        state = self._state
        if not state.is_ours(pods[0]):
            return COMMON_LANE
        return state.queue_order.lane_of(state.units.peek(pods[0]), pods)
