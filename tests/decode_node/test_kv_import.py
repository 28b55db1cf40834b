"""Which of a request's choices go on from the KV that was sent for it."""

from types import SimpleNamespace

import pytest

from baton.role_hooks import role_hooks
from baton_common.protocol.messages import Attempt, ChoiceTokens, GenerateCommand
from baton_common.protocol.prefix_hash import prefix_hash
from baton_common.protocol.sampling_params import SamplingParams
from kv_transfer.protocol import KvPrefixInfo, KvTransferContents, ReserveKvMessage
from model_engine.cache.block_manager import BlockManager
from model_engine.cache.state import LayerCacheSpec
from model_engine.engine import Engine
from model_engine.scheduling.scheduler import Scheduler
from model_engine.scheduling.step_time_estimator import StepTimeEstimator
from node_runtime.inbox import StepLoopInbox
from node_runtime.node import NodeStepLoop

ATTEMPT, PROMPT = Attempt("m", 0, 0), (1, 2, 3, 4, 5)


@pytest.fixture
def scheduler():
    return Scheduler(BlockManager(50, 2, 8), 10)


@pytest.fixture
def node(scheduler):
    pool = SimpleNamespace(page_size=2, stores=[LayerCacheSpec.attention("layer", 1, 8)])
    engine = Engine(scheduler, None, pool, StepTimeEstimator(), None, "", vocab_size=10, max_tokens=100)
    return NodeStepLoop("decode", engine, StepLoopInbox(), role_hooks, None, lambda: 0.0)


def lease(node, logs):
    leases = node.leases
    prefixes = tuple(KvPrefixInfo(choice, len(log), prefix_hash(log, "")) for choice, log in logs.items())
    leases.reserve("x", ReserveKvMessage(KvTransferContents(ATTEMPT, prefixes), leases.manifest, logs[0], ""))
    leases.by_attempt[ATTEMPT].committed = True


@pytest.mark.parametrize(
    ("sent", "answers", "options", "computed"),
    [
        ({0: PROMPT}, {0: (6,)}, {}, {0: 5}),
        ({0: PROMPT}, {1: (6,), 2: (7,)}, {}, {1: 5, 2: 5}),  # the prefix's own choice has ended
        ({0: (*PROMPT, 6), 1: (*PROMPT, 7)}, {0: (6, 6, 6), 1: (7, 7)}, {}, {0: 6, 1: 6}),
        ({0: (*PROMPT, 6), 1: (*PROMPT, 7)}, {1: (7, 7), 2: (8, 8)}, {}, {1: 6, 2: 0}),
        ({0: PROMPT}, {0: (6,), 1: ()}, {}, {0: 5, 1: 0}),  # nothing would be left for the second to compute
        ({0: PROMPT}, {0: ()}, {}, {0: 0}),
        ({0: (9, *PROMPT[1:])}, {0: (6,)}, {}, {0: 0}),
        ({0: PROMPT}, {0: (6,)}, {"cache_salt": "other"}, {0: 0}),
        ({0: PROMPT[:3]}, {0: ()}, {"logprobs_from": 2}, {0: 0}),
    ],
)
def test_kv_serves_only_the_logs_that_it_begins(sent, answers, options, computed, node, scheduler):
    lease(node, sent)
    choices = tuple(ChoiceTokens(*choice) for choice in answers.items())
    command = GenerateCommand(ATTEMPT, PROMPT, 20, SamplingParams(), choices, **options)
    node.handle(command)
    assert {choice: sequence.computed for choice, sequence in scheduler.sequences[ATTEMPT].items()} == computed
    scheduler.remove(ATTEMPT)
    assert scheduler.blocks.pages.held == 0


def test_a_master_is_not_offered_the_room_that_anothers_transfer_holds(node):
    lease(node, {0: PROMPT})
    loads = node.load_for("m"), node.load_for("other")
    assert [(load.room_pages, load.room_sequences) for load in loads] == [(50, 8), (47, 7)]
