"""The `baton` command, with a pause in each step, as a real model would have.

A stream on the tiny model would otherwise grow by a thousand tokens for each second that a test waits.
"""

import time

from baton.cli import main
from model_engine.scheduler import Scheduler

commit = Scheduler.commit


def commit_late(*arguments):
    time.sleep(0.02)
    commit(*arguments)


Scheduler.commit = commit_late
main()
