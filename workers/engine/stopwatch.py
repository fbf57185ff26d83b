"""How a caller that has a clock learns where an attempt's time goes."""

from workers.model import Pod

SUCCESS, UNSCHEDULABLE = "Success", "Unschedulable"


class Stopwatch:
    """This one times nothing."""

    def start(self, pod: Pod) -> None: ...

    def lap(self, extension_point: str, status: str = SUCCESS) -> None:
        """The time since the start, or the last lap, went to this extension point."""

    def stop(self) -> None: ...
