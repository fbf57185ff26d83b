"""`berth`, unfenced as kube-scheduler is: no intents are logged, and a bind names only its UID.

It exists to show that the chaos checker can fail.
"""

from cluster.cli import main
from cluster.coordination.commit_log import CommitLog
from cluster.kube import writes

commit = CommitLog.commit


async def commit_nothing(log):
    if log.recovering:  # a new Lease must still lose that mark
        await commit(log)


if __name__ == "__main__":
    CommitLog.commit = commit_nothing
    CommitLog.outdated = False
    writes._exactly = lambda pod: writes.Preconditions(uid=pod.uid)
    main()
