from collections import Counter
from dataclasses import replace

import pytest

from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import (
    AbortCommand,
    AttemptStarted,
    ChoiceTokens,
    DropChoiceCommand,
    GenerateCommand,
    KvTransferStatus,
    Logprobs,
    MigrateCommand,
    PromptLogprobs,
    SampledToken,
)
from baton_common.settings import RoutingPolicyName
from pd_master.cluster.registry import RegistrationRefused
from pd_master.errors import RequestError
from pd_master.scheduling.actions import DisconnectNode, FailoverObserved, SendToNode
from pd_master.scheduling.phases import DispatchPhase
from tests.support.master import DRAINING, EOS, FINGERPRINT, IDLE, Master, commands, delivered


@pytest.fixture
def master():
    return Master()


@pytest.mark.parametrize("token_first", [True, False])
def test_decode_goes_on_once_both_the_token_and_the_kv_are_in(master, token_first):
    prefill, decode = master.join("prefill"), master.join("decode")
    attempt = master.submit().attempt
    reports = [(prefill, SampledToken(attempt, 3, 42)), (decode, KvTransferStatus(attempt, "ready"))]
    first, second = (master.on_report(*report) for report in (reports if token_first else reversed(reports)))

    assert delivered(first if token_first else second) == [42]
    assert not commands(first, GenerateCommand)
    ((node, command),) = commands(second, GenerateCommand)
    assert (node, command.attempt, command.common_prefix, command.handoff) == (decode, attempt, (1, 1, 1, 42), None)
    assert not prefill.assigned


def test_a_log_that_ends_at_its_first_token_never_reaches_decode(master):
    prefill, decode = master.join("prefill"), master.join("decode")
    master.submit(new_tokens=1)
    assert [(node, command.handoff) for node, command in commands(master.actions(), GenerateCommand)] == [
        (prefill, None)
    ]

    attempt = master.submit().attempt
    master.on_report(decode, KvTransferStatus(attempt, "ready"))
    actions = master.on_report(prefill, SampledToken(attempt, 3, EOS))
    assert not commands(actions, GenerateCommand)
    assert (decode, AbortCommand(attempt)) in commands(actions, AbortCommand)


def test_the_wait_for_kv_times_silence_and_then_decode_computes_the_log_itself():
    master = Master(handoff_timeout=10)
    prefill, decode = master.join("prefill"), master.join("decode")
    generation = master.submit()
    attempt = generation.attempt
    master.dispatcher.tick(500)  # time in the prefiller's queue does not count
    master.on_report(prefill, SampledToken(attempt, 3, 42), now=500)
    master.on_report(decode, KvTransferStatus(attempt, "receiving"), now=509)
    master.dispatcher.tick(518)
    assert generation.phase is DispatchPhase.AWAITING_KV

    master.dispatcher.tick(520)
    actions = master.actions()
    assert commands(actions, AbortCommand) == [(prefill, AbortCommand(attempt)), (decode, AbortCommand(attempt))]
    ((node, command),) = commands(actions, GenerateCommand)
    assert (node, command.attempt.number, command.common_prefix) == (decode, 1, (1, 1, 1, 42))


def test_what_an_older_attempt_says_is_ignored_and_its_node_told_to_free_it(master):
    prefill, decode = master.join("prefill"), master.join("decode")
    old = master.submit().attempt
    master.on_report(prefill, KvTransferStatus(old, "broken"))
    assert master.on_report(decode, SampledToken(old, 3, 42)) == [SendToNode(decode, AbortCommand(old))]


def test_a_token_out_of_turn_is_a_protocol_error(master):
    node = master.join("unified")
    generation = master.submit()
    with pytest.raises(ProtocolError, match="position 4"):
        master.on_report(node, SampledToken(generation.attempt, 4, 42))
    assert len(generation.log) == 3


def test_requests_wait_in_order_for_room_on_decode_and_a_refused_one_goes_first(master):
    prefill, decode = master.join("prefill"), master.join("decode")
    first, large, medium = master.submit(600), master.submit(600), master.submit(300)
    assert [command.attempt.log_id for _, command in commands(master.actions(), GenerateCommand)] == [first.id]

    assert not commands(master.on_report(prefill, KvTransferStatus(first.attempt, "busy")), GenerateCommand)
    assert [command.attempt.log_id for _, command in commands(master.on_report(decode), GenerateCommand)] == [first.id]
    master.dispatcher.cancel([first])
    assert [command.attempt.log_id for _, command in commands(master.actions(), GenerateCommand)] == [
        large.id,
        medium.id,
    ]


def test_a_prompt_that_no_prefill_node_fits_is_computed_on_decode(master):
    master.join("prefill", max_tokens=50)
    decode = master.join("decode")
    master.submit(50)
    assert [(node, command.handoff) for node, command in commands(master.actions(), GenerateCommand)] == [
        (decode, None)
    ]


def test_a_log_without_a_limit_may_go_to_a_small_node_and_leaves_when_it_outgrows_it(master):
    small, large = master.join("unified", max_tokens=5), master.join("unified")
    generation = master.submit(3, 997, open_ended=True)
    assert [(node, command.max_length) for node, command in commands(master.actions(), GenerateCommand)] == [(small, 5)]
    actions = master.on_report(small, SampledToken(generation.attempt, 3, 41), SampledToken(generation.attempt, 4, 42))
    assert delivered(actions) == [41, 42]
    ((node, command),) = commands(actions, GenerateCommand)
    assert (node, command.common_prefix, command.max_length) == (large, (1, 1, 1, 41, 42), 1000)
    assert {master.submit(3, 997).route.decoder for _ in range(4)} == {large}


def test_a_silent_node_is_lost_and_its_log_goes_on_elsewhere():
    master = Master(node_timeout=10)
    silent, generation, other = master.join("unified"), master.submit(), master.join("unified")
    master.on_report(silent, SampledToken(generation.attempt, 3, 42), now=1)
    master.on_report(other, now=9)
    master.dispatcher.tick(12)
    assert list(master.dispatcher.registry) == [other]
    ((node, command),) = commands(master.actions(), GenerateCommand)
    assert (node, command.common_prefix) == (other, (1, 1, 1, 42))


@pytest.mark.parametrize(("token_after", "errors"), [(None, ["nodes_lost"]), (2, [])])
def test_a_request_fails_when_it_has_seen_three_nodes_go_with_no_token_in_between(master, token_after, errors):
    for _ in range(4):
        master.join("unified")
    generation = master.submit()
    for loss in range(3):
        if loss == token_after:
            master.on_report(generation.route.decoder, SampledToken(generation.attempt, 3, 42))
        master.dispatcher.leave(generation.route.decoder)
        master.pass_backoff()
    assert [error.code for error in delivered(master.actions())] == errors


def test_a_request_that_kills_decode_nodes_is_not_saved_by_the_prefillers_tokens(master):
    prefill, *_ = master.join("prefill"), *(master.join("decode") for _ in range(4))
    generation = master.submit()
    master.on_report(prefill, AttemptStarted(generation.attempt), SampledToken(generation.attempt, 3, 42))
    master.on_report(generation.route.decoder, KvTransferStatus(generation.attempt, "ready"))
    for _ in range(3):
        assert generation.route.remote_prefiller is None
        master.dispatcher.leave(generation.route.decoder)
        master.pass_backoff()
    assert [error.code for error in delivered(master.actions())] == ["nodes_lost"]


def test_the_context_does_not_shrink_while_the_only_decode_node_is_replaced(master):
    master.join("prefill", max_tokens=500)
    master.on_report(master.join("decode"), load=DRAINING)
    assert (len(master.dispatcher.registry), master.dispatcher.registry.max_tokens) == (1, 1000)
    generation = master.submit(700)
    assert master.join("decode", max_tokens=800) is generation.route.decoder
    assert master.dispatcher.registry.max_tokens == 800


def test_a_draining_node_is_listed_until_other_masters_have_taken_their_work_too(master):
    node = master.join("decode")
    assert master.on_report(node, load=replace(DRAINING, running=1)) == []
    assert master.on_report(node, load=DRAINING) == [DisconnectNode(node)]


def test_nodes_that_die_together_do_not_use_up_a_requests_chances(master):
    *one_host, survivor = [master.join("unified") for _ in range(5)]
    generation = master.submit()
    while one_host:
        next_in_line = generation.route.decoder if generation.route else one_host[0]
        one_host.remove(next_in_line)
        master.dispatcher.leave(next_in_line)
        if len(one_host) == 2:
            master.dispatcher.tick(1)
    master.pass_backoff()
    assert (generation.route.decoder, delivered(master.actions())) == (survivor, [])


def test_a_request_in_a_prefillers_queue_is_not_blamed_for_decode_nodes_that_never_saw_it(master):
    master.join("prefill"), master.join("decode")
    generation = master.submit()
    for _ in range(5):
        master.join("decode")
        master.dispatcher.leave(generation.route.decoder)
    assert (generation.phase, delivered(master.actions())) == (DispatchPhase.PREFILLING, [])


def test_a_log_without_a_node_waits_a_bounded_time_and_holds_up_nobody():
    master = Master(failover_timeout=10)
    large, long = master.join("unified"), master.submit(500)
    master.dispatcher.leave(large)
    master.dispatcher.tick(100)
    small = master.join("unified", max_tokens=50)
    assert master.submit().route.decoder is small
    master.dispatcher.tick(109)
    assert (long.phase, delivered(master.actions())) == (DispatchPhase.QUEUED, [])
    master.dispatcher.tick(110)
    assert [error.status for error in delivered(master.actions())] == [503]


def test_a_waiting_log_goes_to_the_next_node_that_joins_with_the_same_weights(master):
    node, generation = master.join("unified"), master.submit()
    master.dispatcher.leave(node)
    other_weights = replace(FINGERPRINT, weights="other")
    with pytest.raises(RegistrationRefused, match="weights"):
        master.join("prefill", fingerprint=other_weights)
    assert master.join("prefill") is generation.route.decoder

    master.dispatcher.leave(generation.route.decoder)
    master.dispatcher.cancel([generation])
    assert master.join("unified", fingerprint=other_weights) in master.dispatcher.registry


def test_a_log_goes_on_in_the_same_numerics_class(master):
    first, generation = master.join("decode", numerics="a"), master.submit()
    master.on_report(first, SampledToken(generation.attempt, 3, 42))
    master.join("prefill", numerics="b"), master.join("decode", numerics="b")
    alike = master.join("decode", replace(IDLE, running=9), numerics="a")
    master.dispatcher.leave(first)
    assert generation.route.nodes == [alike]
    master.dispatcher.leave(alike)
    master.pass_backoff()
    assert [node.info.numerics for node in generation.route.nodes] == ["b", "b"]


def test_a_paused_log_holds_no_node_and_no_place_in_the_queue(master):
    node, generation = master.join("unified"), master.submit()
    master.on_report(node, SampledToken(first := generation.attempt, 3, 42))
    master.dispatcher.pause([generation])
    assert (master.actions(), master.dispatcher.queued) == ([SendToNode(node, AbortCommand(first))], 0)
    master.dispatcher.resume([generation])
    assert [command.common_prefix for _, command in commands(master.actions(), GenerateCommand)] == [(1, 1, 1, 42)]


@pytest.fixture
def migrating(master):
    """A stream whose node has been told to migrate it."""
    source, generation = master.join("decode"), master.submit()
    master.on_report(source, AttemptStarted(generation.attempt), SampledToken(generation.attempt, 3, 41))
    assert not master.on_report(source, load=DRAINING), "it has nowhere to go yet"
    target = master.join("decode")
    ((_, migrate),) = commands(master.actions(), MigrateCommand)
    return source, target, generation, migrate


def test_a_stream_runs_on_while_it_migrates_and_its_node_is_then_let_go(master, migrating):
    source, target, _, migrate = migrating
    assert delivered(master.on_report(source, SampledToken(migrate.attempt, 4, 42), load=DRAINING)) == [42]
    actions = master.on_report(target, KvTransferStatus(migrate.successor, "ready"))
    ((node, command),) = commands(actions, GenerateCommand)
    assert (node, command.attempt, command.common_prefix) == (target, migrate.successor, (1, 1, 1, 41, 42))
    assert commands(actions, AbortCommand) == [(source, AbortCommand(migrate.attempt))]
    assert (actions[-1], FailoverObserved() in actions) == (DisconnectNode(source), False)


def test_a_migration_that_is_refused_or_loses_its_target_costs_the_stream_nothing(master, migrating):
    source, target, generation, migrate = migrating
    master.on_report(source, KvTransferStatus(migrate.successor, "busy"), load=DRAINING)
    ((_, again),) = commands(master.on_report(target), MigrateCommand)
    assert again.successor != migrate.successor
    master.dispatcher.leave(target)
    assert (generation.attempt, generation.route.decoder) == (migrate.attempt, source)


@pytest.mark.parametrize("state", ["broken", "empty"])
def test_without_its_kv_a_stream_leaves_all_the_same(master, migrating, state):
    source, target, generation, migrate = migrating
    master.on_report(source, KvTransferStatus(migrate.successor, state), load=DRAINING)
    assert (generation.route.decoder, list(master.dispatcher.registry)) == (target, [target])


def test_a_draining_prefill_node_gives_back_its_queue_and_finishes_the_prompt_that_it_has_begun(master):
    leaving, _ = master.join("prefill"), master.join("decode")
    begun, queued, other = master.submit(), master.submit(), master.join("prefill")
    master.on_report(leaving, AttemptStarted(begun.attempt), load=DRAINING)
    assert [each.route.remote_prefiller for each in (begun, queued, master.submit())] == [leaving, other, other]


def test_a_node_that_registers_again_replaces_its_old_link(master):
    master.join("unified", id="same")
    generation = master.submit()
    new = master.join("unified", id="same")
    assert list(master.dispatcher.registry) == [new]
    assert master.dispatcher.registry.peak_nodes == 1
    assert (generation.route.decoder, generation.attempt.number) == (new, 1)


def test_a_request_that_is_requeued_counts_as_queued_again(master):
    prefill, _ = master.join("prefill"), master.join("decode")
    generation = master.submit()
    master.on_report(prefill, AttemptStarted(generation.attempt), now=2)
    assert master.dispatcher.queued == 0
    master.on_report(prefill, KvTransferStatus(generation.attempt, "busy"))
    assert (master.dispatcher.queued, generation.started_at) == (1, 2)


def test_the_queue_is_bounded():
    master = Master(max_queued_requests=2)
    master.join("unified")
    first, _ = master.submit(), master.submit()
    with pytest.raises(RequestError, match="queue is full"):
        master.submit()
    master.dispatcher.cancel([first])
    assert master.submit().phase is DispatchPhase.RUNNING


@pytest.mark.parametrize("field", ["config", "tokenizer", "weights", "precision"])
def test_a_node_that_differs_is_refused_with_the_field_named(master, field):
    master.join("prefill")
    with pytest.raises(RegistrationRefused, match=field):
        master.join("decode", fingerprint=replace(FINGERPRINT, **{field: "other"}))


@pytest.mark.parametrize("selector", RoutingPolicyName)
def test_each_selector_spreads_a_burst_over_both_roles(selector):
    master = Master(selector=selector)
    nodes = [master.join(role) for role in ("prefill", "prefill", "decode", "decode")]
    shares = Counter(node for _ in range(100) for node in master.submit().route.nodes)
    spread = 15 if selector is RoutingPolicyName.RANDOM else 0
    assert all(abs(shares[node] - 50) <= spread for node in nodes)


@pytest.mark.parametrize(("selector", "turns"), [("least-load", [0, 1, 1, 1]), ("round-robin", [0, 1, 0, 1])])
def test_least_load_avoids_the_node_with_the_long_prompt_and_round_robin_does_not(selector, turns):
    master = Master(selector=RoutingPolicyName(selector))
    prefillers, _ = [master.join("prefill"), master.join("prefill")], master.join("decode")
    assert [prefillers.index(master.submit(length).route.remote_prefiller) for length in (500, 5, 5, 5)] == turns


def test_choices_go_to_decode_together_once_each_has_its_token(master):
    prefill, decode = master.join("prefill"), master.join("decode")
    attempt = master.submit(choices=3).attempt
    master.on_report(decode, KvTransferStatus(attempt, "ready"))
    assert not commands(
        master.on_report(prefill, SampledToken(attempt, 3, 41, choice=0), SampledToken(attempt, 3, EOS, choice=1)),
        GenerateCommand,
    )
    ((node, command),) = commands(master.on_report(prefill, SampledToken(attempt, 3, 43, choice=2)), GenerateCommand)
    assert (node, command.choices) == (decode, (ChoiceTokens(0, (41,)), ChoiceTokens(2, (43,))))


def test_choices_that_have_diverged_go_on_without_a_handoff_each_from_its_own_place(master):
    prefill, decode = master.join("prefill"), master.join("decode")
    attempt = master.submit(choices=2).attempt
    master.on_report(prefill, SampledToken(attempt, 3, 41, choice=0))
    master.join("prefill")
    master.dispatcher.leave(prefill)
    ((node, command),) = commands(master.actions(), GenerateCommand)
    assert (node, command.handoff, command.choices) == (decode, None, (ChoiceTokens(0, (41,)), ChoiceTokens(1, ())))


def test_a_closed_choice_is_dropped_and_ignored_and_closing_the_last_ends_the_attempt(master):
    node = master.join("unified")
    generation = master.submit(choices=2)
    attempt, _ = generation.attempt, master.actions()
    master.dispatcher.close_choice(generation, 0)
    assert master.actions() == [SendToNode(node, DropChoiceCommand(attempt, 0))]
    assert delivered(
        master.on_report(node, SampledToken(attempt, 3, 41, choice=0), SampledToken(attempt, 3, 42, choice=1))
    ) == [42]
    master.dispatcher.close_choice(generation, 1)
    assert master.actions() == [SendToNode(node, AbortCommand(attempt))]


def test_each_choice_counts_against_decodes_room_but_many_wait_only_for_a_quarter_of_it(master):
    master.join("prefill"), master.join("decode")
    first, second, wide = master.submit(choices=70), master.submit(choices=10), master.submit(choices=128)
    assert (first.phase, second.phase, wide.phase) == (
        DispatchPhase.PREFILLING,
        DispatchPhase.PREFILLING,
        DispatchPhase.QUEUED,
    )
    master.dispatcher.cancel([second])
    assert wide.phase is DispatchPhase.PREFILLING


def test_prompt_logprobs_go_on_from_where_a_lost_node_left_them_and_need_no_token(master):
    first, second, logprobs = master.join("unified"), master.join("unified"), Logprobs(-1.0, ())
    generation = master.submit(4, 0, pending_logprobs=range(1, 4))
    master.on_report(first, PromptLogprobs(generation.attempt, 1, (logprobs, logprobs)))
    master.dispatcher.leave(first)
    assert [(node, command.logprobs_from) for node, command in commands(master.actions(), GenerateCommand)] == [
        (second, 3)
    ]
    master.on_report(second, PromptLogprobs(generation.attempt, 3, (logprobs,)))
    assert generation.phase is DispatchPhase.ENDED
