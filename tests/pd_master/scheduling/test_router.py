"""Where a log goes, by caches, queues and speeds."""

from collections import Counter
from dataclasses import replace

import pytest

from baton_common.protocol.messages import (
    AttemptQueued,
    AttemptStarted,
    GenerateCommand,
    KvTransferStatus,
    MigrateCommand,
    SampledToken,
    SwitchRoleCommand,
)
from baton_common.protocol.prefix_hash import PageHashes
from baton_common.scheduling.step_costs import StepCosts
from baton_common.settings import LocalPrefillMode, RoutingPolicyName
from tests.support.master import IDLE, Master, commands

SYSTEM = tuple(range(2, 302))


@pytest.fixture
def master():
    return Master(local_prefill=LocalPrefillMode.AUTO)


def hashes(token_ids=SYSTEM, salt=""):
    return tuple(PageHashes(salt).of(token_ids, 10))


def test_a_prompt_goes_where_its_prefix_is_until_that_is_evicted_or_the_queue_is_too_long(master):
    cold, warm, _ = master.join("prefill"), master.join("prefill"), master.join("decode")

    def prefiller(**options):
        generation = master.submit(600, begins=SYSTEM, **options)
        prefill = generation.route.remote_prefiller
        master.dispatcher.cancel([generation])
        return prefill

    master.on_report(warm, cached=hashes())
    assert [prefiller(), prefiller(), prefiller(cache_salt="other")] == [warm, warm, cold]
    master.on_report(warm, load=replace(IDLE, backlog_s=60))
    assert prefiller() is cold
    master.on_report(warm, evicted=hashes())
    assert cold in (prefiller(), prefiller())


def test_a_burst_is_spread_before_any_node_has_reported_it_and_is_not_counted_twice_after(master):
    nodes = [master.join("prefill"), master.join("prefill"), master.join("unified")]
    generations = [master.submit(200, new_tokens=1) for _ in range(30)]
    assert Counter(each.route.decoder for each in generations) == dict.fromkeys(nodes, 10)
    acknowledged = [AttemptQueued(each.attempt) for each in generations if each.route.decoder is nodes[0]]
    master.on_report(nodes[0], *acknowledged, load=replace(IDLE, backlog_s=2))
    assert nodes[0].backlog_s == 2


@pytest.mark.parametrize(("prefill_tokens", "ratio"), [(1000, 3), (10, 1)])
def test_shares_follow_speeds_once_those_are_measured(master, prefill_tokens, ratio):
    slow = master.join("prefill", replace(IDLE, costs=StepCosts(0.03, 0.003), prefill_tokens=prefill_tokens))
    fast = master.join("prefill", replace(IDLE, prefill_tokens=9000))
    master.join("decode")
    shares = Counter(master.submit(200, new_tokens=1).route.decoder for _ in range(200))
    assert shares[fast] / shares[slow] == pytest.approx(ratio, rel=0.2)


def test_a_session_stays_with_its_nodes_among_equals(master):
    for role in ("prefill", "prefill", "decode", "decode"):
        master.join(role)

    def nodes_of(session_id):
        generation = master.submit(100, session_id=session_id)
        nodes = tuple(generation.route.nodes)
        master.dispatcher.cancel([generation])
        return nodes

    assert len({nodes_of("a") for _ in range(3)}) == 1
    assert len({nodes_of(None) for _ in range(8)}) > 1


@pytest.mark.parametrize("selector", list(RoutingPolicyName))
@pytest.mark.parametrize(
    ("prompt_tokens", "begins", "decode_s", "local"),
    [
        (325, SYSTEM, 0, True),
        (325, SYSTEM, 0.1, True),
        (600, SYSTEM, 0, False),
        (8, (), 0, True),
        (100, (), 0, False),
    ],
)
def test_decode_prefills_only_a_short_remainder_itself(selector, prompt_tokens, begins, decode_s, local):
    for mode in LocalPrefillMode:
        master = Master(local_prefill=mode, selector=selector)
        prefill, decode = master.join("prefill"), master.join("decode")
        master.on_report(decode, load=replace(IDLE, decode_s=decode_s), cached=hashes())
        route = master.submit(prompt_tokens, begins=begins).route
        assert route.nodes == ([decode] if local and mode is LocalPrefillMode.AUTO else [prefill, decode])


@pytest.mark.parametrize("new_tokens", [1, 5])
def test_a_follow_up_goes_to_the_decode_node_that_has_it_unless_the_handoff_is_quicker(master, new_tokens):
    prefill, _, holder = master.join("prefill"), master.join("decode"), master.join("decode")
    master.on_report(prefill, cached=hashes()[:20])
    master.on_report(holder, cached=hashes())
    assert master.submit(325, new_tokens, SYSTEM).route.nodes == [holder]
    master.on_report(holder, load=replace(IDLE, backlog_s=60))
    assert master.submit(325, new_tokens, SYSTEM).route.prefiller is prefill


def test_cached_tokens_are_those_of_the_first_attempt_to_start(master):
    first, second = master.join("unified"), master.join("unified")
    generation = master.submit(100)
    master.on_report(first, AttemptStarted(generation.attempt, 20))
    master.dispatcher.leave(first)
    master.on_report(second, AttemptStarted(generation.attempt, 90))
    assert generation.cached_tokens == 20


def test_the_masters_queue_goes_by_priority_but_gives_an_overdue_log_its_turn():
    master = Master()
    master.join("prefill")
    full = replace(IDLE, room_sequences=0)
    decode = master.join("decode", full)

    def dispatch_order(now):
        generations = [master.submit(50, priority=priority) for priority in (1, 0, 0, -1, 0, 0, 0)]
        sent = [command.attempt.log_id for _, command in commands(master.on_report(decode, now=now), GenerateCommand)]
        master.dispatcher.cancel(generations)
        master.on_report(decode, load=full, now=now)
        return [log_id - generations[0].id for log_id in sent]

    assert dispatch_order(now=1) == [3, 1, 2, 4, 5, 6, 0]
    assert dispatch_order(now=100).index(0) < 4


def test_in_an_overload_the_masters_queue_first_serves_those_that_can_be_in_time():
    master = Master()
    master.join("prefill")
    decode = master.join("decode", replace(IDLE, room_sequences=0))
    generations = [master.submit(50, now=now) for now in (0, 1, 7, 8)]
    master.dispatcher.tick(9)
    sent = commands(master.on_report(decode, now=9), GenerateCommand)
    assert [command.attempt for _, command in sent] == [generations[index].attempt for index in (0, 2, 3, 1)]


def test_a_node_that_switches_to_prefill_migrates_its_streams_and_gets_prompts(master):
    first = master.join("unified")
    generation = master.submit(50)
    master.on_report(first, SampledToken(generation.attempt, 50, 7))
    second = master.join("decode")
    master.dispatcher.switch_role(first, "prefill")
    assert commands(master.actions(), SwitchRoleCommand) == [(first, SwitchRoleCommand("prefill"))]

    ((source, migrate),) = commands(master.on_report(first, role="prefill"), MigrateCommand)
    master.on_report(second, KvTransferStatus(migrate.successor, "ready"))
    assert (source, generation.route.nodes, first.shedding) == (first, [second], False)
    assert master.submit(50).route.nodes == [first, second]


def test_a_stream_migrates_again_if_its_target_switched_to_prefill_meanwhile(master):
    first = master.join("unified")
    generation = master.submit(50)
    master.on_report(first, SampledToken(generation.attempt, 50, 7))
    second = master.join("decode")
    ((_, migrate),) = commands(master.on_report(first, role="prefill"), MigrateCommand)
    master.on_report(second, role="prefill")
    master.join("decode")
    master.on_report(second, KvTransferStatus(migrate.successor, "ready"))
    ((source, _),) = commands(master.on_report(second, AttemptStarted(migrate.successor)), MigrateCommand)
    assert source is second


def test_a_cluster_that_got_both_roles_by_a_switch_serves_on_with_one_role(master):
    first, _ = master.join("decode"), master.join("decode")
    master.on_report(first, role="prefill")
    master.dispatcher.leave(first)
    assert master.dispatcher.registry.missing_roles == []


@pytest.mark.parametrize(("decode_s", "local"), [(0.2, True), (0.23, False)])
def test_decode_prefills_no_follow_up_for_which_its_streams_leave_no_slack(master, decode_s, local):
    master.join("prefill")
    master.on_report(decode := master.join("decode"), load=replace(IDLE, decode_s=decode_s), cached=hashes())
    assert (master.submit(305, begins=SYSTEM).route.prefiller is decode) == local
