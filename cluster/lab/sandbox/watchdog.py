"""Leads the process group of a sandbox, and kills the group when the sandbox's owner is gone.

Standard input is a pipe from the owner, which the kernel closes however the owner dies. The
arguments are directories to remove afterwards. Runs as a script, on the standard library alone.
"""

import os
import shutil
import signal
import sys
import time


def main() -> None:
    # An orphaned group with a frozen member is sent SIGHUP.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    sys.stdin.buffer.read()
    group = os.getpid()
    if os.fork() == 0:  # a group's leader cannot leave it, but its child can
        os.setsid()
        os.killpg(group, signal.SIGKILL)
        for directory in sys.argv[1:]:
            time.sleep(0.2)  # let the killed finish their last write
            shutil.rmtree(directory, ignore_errors=True)
    else:
        os.wait()


if __name__ == "__main__":
    main()
