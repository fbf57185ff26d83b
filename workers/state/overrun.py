"""How the engine, which has no clock, is told that a piece of work has had its time."""


class Overrun(BaseException):
    """Raised from a signal handler. It is no Exception, so that no plugin swallows it by habit."""


PLUGIN_FAULTS = (Exception, SystemExit, GeneratorExit, Overrun)
"""All that a plugin can raise, short of the user's Ctrl-C."""


class Unlimited:
    """A limit to enter around each piece of work. This one never runs out."""

    running_out = False
    """Work that can stop early with a useful result should do so now."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass
