"""A dispatcher with no process around it."""

import itertools
import random
from dataclasses import replace

from common.messages import (
    Address,
    Fingerprint,
    Load,
    NodeInfo,
    Pages,
    Report,
)
from common.sampling import Sampling
from common.settings import LocalPrefill, MasterSettings
from pd_master.actions import Deliver, Send
from pd_master.dispatcher import Dispatcher
from pd_master.registry import Member, Registry
from pd_master.selectors import create_selector
from pd_master.token_log import TokenLog

FINGERPRINT = Fingerprint("c", "t", "w", "bfloat16")
IDLE = Load(Pages(100, 100, 0, 0), room_pages=100, room_sequences=100)
DRAINING = replace(IDLE, draining=True)
EOS = 0


class Master:
    """A dispatcher, with the test as its clients, its nodes and its clock."""

    def __init__(self, **settings):
        settings = MasterSettings(**{"node_timeout": 1000, "local_prefill": LocalPrefill.NEVER, **settings})
        select = create_selector(settings.selector, random.Random(0))
        self.dispatcher = Dispatcher("m", settings, Registry("c", "t"), select)
        self.numbers = itertools.count()

    def join(self, role, load=IDLE, **info):
        defaults = NodeInfo(
            f"{role}{next(self.numbers)}", role, "h", 1, FINGERPRINT, "", 10, 1000, 100, (), Address("h", 1)
        )
        self.dispatcher.join(member := Member(replace(defaults, **info), load, heard_at=0))
        return member

    def submit(self, prompt_tokens=3, new_tokens=5, begins=(), now=0, **options):
        prompt = (*begins, *[1] * (prompt_tokens - len(begins)))
        log = TokenLog(prompt, prompt_tokens + new_tokens, Sampling(), frozenset({EOS}), **options)
        return self.dispatcher.submit([log], now)[0]

    def hear(self, member, *events, load=IDLE, now=0, **news):
        self.actions()
        self.dispatcher.hear(member, Report(load, events, **news), now)
        return self.actions()

    def let_logs_rest(self):
        self.dispatcher.tick(1)
        self.dispatcher.tick(2)

    def actions(self):
        return self.dispatcher.take_actions()


def orders(actions, kind):
    return [(a.member, a.order) for a in actions if isinstance(a, Send) and isinstance(a.order, kind)]


def delivered(actions):
    return [getattr(action.item, "token_id", action.item) for action in actions if isinstance(action, Deliver)]
