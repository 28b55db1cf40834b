"""Which of a request's choices go on from the KV that was sent for it."""

from types import SimpleNamespace

import pytest

from baton.role_hooks import role_hooks
from baton_common.protocol.messages import Attempt, ChoiceTokens, GenerateCommand
from baton_common.protocol.prefix_hash import kv_salt, prefix_hash
from baton_common.protocol.sampling_params import SamplingParams
from kv_transfer.protocol import KvPrefixInfo, KvTransferContents, ReserveKvMessage
from model_engine.cache.block_manager import BlockManager
from model_engine.cache.sliding_window import WindowPool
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


def lease(node, logs, salt="", common_tokens=0):
    leases = node.leases
    prefixes = tuple(KvPrefixInfo(choice, len(log), prefix_hash(log, salt)) for choice, log in logs.items())
    plan = KvTransferContents(ATTEMPT, prefixes, common_tokens)
    grant = leases.reserve("x", ReserveKvMessage(plan, leases.manifest, logs[0], salt))
    leases.by_attempt[ATTEMPT].committed = True
    return grant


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


def test_choices_that_have_outgrown_the_short_context_keep_their_kv_and_the_others_do_not_fork_from_it(node, scheduler):
    scheduler.short_context = 6
    lease(node, {0: (*PROMPT, 6, 6), 1: (*PROMPT, 7, 7)}, kv_salt("", long_rope=True))
    choices = ChoiceTokens(0, (6, 6, 6)), ChoiceTokens(1, (7, 7, 7)), ChoiceTokens(2, (8,)), ChoiceTokens(3, (9, 9))
    node.handle(GenerateCommand(ATTEMPT, PROMPT, 20, SamplingParams(), choices))
    states = [
        (each.computed, each.inputs.rope_offset, each.siblings)
        for _, each in sorted(scheduler.sequences[ATTEMPT].items())
    ]
    assert states == [(7, 6, []), (7, 6, []), (0, 0, []), (0, 6, [])]


def test_choices_share_the_prompts_part_of_their_windows(node, scheduler):
    scheduler.blocks.window = WindowPool(8, 2, window=12, step_tokens=10)
    grant = lease(node, {choice: (*PROMPT, choice) for choice in range(3)}, common_tokens=len(PROMPT))
    assert (grant.window_starts, scheduler.blocks.window.pages.held) == ((0, 4, 4), 2 + 3 * 2)


def test_a_master_is_not_offered_the_room_that_anothers_transfer_holds(node):
    lease(node, {0: PROMPT})
    loads = node.load_for("m"), node.load_for("other")
    assert [(load.room_pages, load.room_sequences) for load in loads] == [(50, 8), (47, 7)]
