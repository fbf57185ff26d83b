"""An independent check of Berth's promises, from nothing but what the API server shows.

It shares only signing in with the scheduler, so a mistake in a rule there cannot hide itself.
"""

from cluster.lab.audit.profiles import read_profiles
from cluster.lab.audit.result import Check, Progress, Result
from cluster.lab.audit.session import Audit
from cluster.lab.audit.source import AuditError

__all__ = [
    "Audit",
    "AuditError",
    "Check",
    "Progress",
    "Result",
    "read_profiles",
]
