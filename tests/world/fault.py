"""What the judge raises."""


class Fault(AssertionError):
    def __init__(self, kind, what):
        super().__init__(f"{kind}: {what}")
        self.kind = kind
