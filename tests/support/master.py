"""A dispatcher with no process around it."""

import itertools
import random
from dataclasses import replace

from baton_common.protocol.messages import Address, ModelFingerprint, NodeInfo, NodeLoad, NodeReport, PageCounts
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.settings import LocalPrefillMode, MasterSettings
from pd_master.cluster.registry import NodeRecord, NodeRegistry
from pd_master.scheduling.actions import DeliverOutput, SendToNode
from pd_master.scheduling.dispatcher import Dispatcher
from pd_master.scheduling.selectors import create_selector
from pd_master.scheduling.token_log import TokenLog

FINGERPRINT = ModelFingerprint("c", "t", "w", "bfloat16")
IDLE = NodeLoad(PageCounts(100, 100, 0, 0), room_pages=100, room_sequences=100)
DRAINING = replace(IDLE, draining=True)
EOS = 0


class Master:
    """A dispatcher, with the test as its clients, its nodes and its clock."""

    def __init__(self, **settings):
        settings = MasterSettings(**{"node_timeout": 1000, "local_prefill": LocalPrefillMode.NEVER, **settings})
        select = create_selector(settings.selector, random.Random(0))
        self.dispatcher = Dispatcher("m", settings, NodeRegistry("c", "t"), select)
        self.numbers = itertools.count()

    def join(self, role, load=IDLE, **info):
        defaults = NodeInfo(
            f"{role}{next(self.numbers)}", role, "h", 1, FINGERPRINT, "", 10, 1000, 100, (), Address("h", 1)
        )
        self.dispatcher.join(node := NodeRecord(replace(defaults, **info), load, heard_at=0))
        return node

    def submit(self, prompt_tokens=3, new_tokens=5, begins=(), now=0, **options):
        prompt = (*begins, *[1] * (prompt_tokens - len(begins)))
        log = TokenLog(prompt, prompt_tokens + new_tokens, SamplingParams(), frozenset({EOS}), **options)
        return self.dispatcher.submit([log], now)[0]

    def on_report(self, node, *events, load=IDLE, now=0, **fields):
        self.actions()
        self.dispatcher.on_report(node, NodeReport(load, events, **fields), now)
        return self.actions()

    def pass_backoff(self):
        """Lets the whole tick go by that a request waits before its last failover."""
        self.dispatcher.tick(1)
        self.dispatcher.tick(2)

    def actions(self):
        return self.dispatcher.take_actions()


def commands(actions, kind):
    return [(a.node, a.command) for a in actions if isinstance(a, SendToNode) and isinstance(a.command, kind)]


def delivered(actions):
    return [getattr(action.item, "token_id", action.item) for action in actions if isinstance(action, DeliverOutput)]
