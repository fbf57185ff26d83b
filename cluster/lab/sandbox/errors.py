"""Failures that the lab's commands report in one message, without a traceback."""


class LabError(Exception):
    """The sandbox, or something in it, did not do what was needed."""


class InputError(LabError):
    """The user's file or flag is wrong."""
