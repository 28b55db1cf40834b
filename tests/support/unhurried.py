"""The `baton` command, with a pause in each step, as a real model would have.

A stream on the tiny model would otherwise grow by a thousand tokens for each second that a test waits. Drafts are
weighed against that pause too, and not against measured steps, by which a busy machine would decide how many are tried.
They are off unless a flag asks for them, since they would hurry a stream that repeats itself.
"""

import os
import time

from baton.cli.main import main
from baton_common.scheduling.step_costs import StepCosts
from model_engine.scheduling.scheduler import Scheduler
from model_engine.speculation.speculator import Speculator

SPEED = StepCosts(step_s=0.02, stream_s=0.0005)
commit, extend = Scheduler.commit, Speculator.extend


def commit_late(*arguments):
    time.sleep(SPEED.step_s)
    commit(*arguments)


os.environ["BATON_SPECULATIVE"] = "none"
Scheduler.commit = commit_late
Speculator.extend = lambda speculator, plan, _: extend(speculator, plan, SPEED)
main()
