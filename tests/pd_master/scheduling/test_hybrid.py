"""When roles give way: routes, their review, moves of streams, and a handoff's first token."""

from dataclasses import replace

import pytest

from baton_common.protocol.messages import (
    AttemptQueued,
    AttemptStarted,
    GenerateCommand,
    KvTransferStatus,
    MigrateCommand,
    SampledToken,
)
from baton_common.settings import LocalPrefillMode
from pd_master.errors import shutting_down
from tests.support.master import IDLE, Master, commands, delivered

# An empty step takes 10 ms, and the default SLO leaves 228 ms beside it.
HALF_FULL, OVERFULL = (replace(IDLE, decode_s=decode_s) for decode_s in (0.12, 0.4))
QUEUEING = replace(IDLE, backlog_s=1)


def pair(prefill=IDLE, decode=IDLE, core_group=None, **settings):
    master = Master(**{"local_prefill": LocalPrefillMode.AUTO, **settings})
    return master, *(master.join(*each, core_group=core_group) for each in (("prefill", prefill), ("decode", decode)))


def roles(generation):
    return generation.route and "+".join(node.role for node in generation.route.nodes)


@pytest.mark.parametrize(
    ("prefill", "decode", "apart", "on_shared_cores", "strictly"),
    [
        (IDLE, IDLE, "prefill+decode", "prefill+decode", "prefill+decode"),
        (QUEUEING, IDLE, "decode", "decode", "prefill+decode"),
        (IDLE, HALF_FULL, "prefill", "prefill+decode", "prefill+decode"),
        (QUEUEING, OVERFULL, "prefill", "prefill+decode", "prefill+decode"),
        (IDLE, replace(IDLE, room_pages=0), "prefill", "prefill", None),
    ],
    ids=["room", "prompts queue", "streams crowd", "both", "no pages"],
)
def test_a_request_goes_to_the_side_that_has_room(prefill, decode, apart, on_shared_cores, strictly):
    options = {}, {"core_group": "a"}, {"local_prefill": LocalPrefillMode.NEVER}
    routes = [roles(pair(prefill, decode, **each)[0].submit(200, 100)) for each in options]
    assert routes == [apart, on_shared_cores, strictly]


@pytest.mark.parametrize(
    ("itl_slo", "decode_s", "streams", "route"),
    [
        (0.04, 0.01, 9, "prefill+decode"),
        (0.3, 0.12, 9, "prefill"),
        (0.04, 0.03, 9, "prefill"),
        (0.04, 0.01, 1, "prefill"),
    ],
    ids=["a tight SLO", "a loose one", "the decoder is full", "it holds few streams"],
)
def test_a_busy_prefill_node_keeps_no_stream_that_would_shrink_its_chunks(itl_slo, decode_s, streams, route):
    master, prefill, _ = pair(decode=replace(IDLE, decode_s=decode_s, running=streams), itl_slo=itl_slo)
    first = master.submit(200, 100)
    assert roles(first) == "prefill"
    for second in range(60):
        master.on_report(prefill, load=replace(IDLE, prefill_s=second, backlog_s=0.05), now=second)
        master.dispatcher.tick(second)
    generation = master.submit(200, 100, now=60)
    assert roles(generation) == route
    master.dispatcher.cancel([generation])
    master.on_report(prefill, AttemptQueued(first.attempt), load=replace(IDLE, prefill_s=60), now=60)
    assert roles(master.submit(200, 100, now=60)) == "prefill", "the prompts have stopped"


@pytest.mark.parametrize(("decode_s", "stream_nodes"), [(0.005, 1), (0.018, 2), (0.03, 3)])
def test_while_prefill_is_busy_the_streams_take_as_many_nodes_as_they_need(decode_s, stream_nodes):
    """This SLO leaves 22 ms of a step for streams."""
    master = Master(local_prefill=LocalPrefillMode.AUTO, itl_slo=0.04)
    nodes = [master.join(role) for role in ("decode", "decode", "prefill", "prefill")]
    for second in range(60):
        for node in nodes:
            load = replace(IDLE, prefill_s=second, decode_s=decode_s * (node.role == "decode"), room_pages=10**6)
            master.on_report(node, load=replace(load, running=9 * (node.role == "decode"), backlog_s=0.05), now=second)
        master.dispatcher.tick(second)
    routes = [master.submit(200, 100, now=60).route for _ in range(30)]
    assert {nodes[stream_nodes - 1]} <= {route.decoder for route in routes} <= set(nodes[:stream_nodes])
    assert {route.prefiller for route in routes} >= set(nodes[stream_nodes:])


@pytest.mark.parametrize("has_other_decoder", [True, False])
def test_a_handoff_is_rerouted_once_if_its_decoder_has_filled_up_by_its_turn(has_other_decoder):
    master, prefill, decode = pair()
    generation = master.submit(200, 100)
    expected = [prefill, master.join("decode")] if has_other_decoder else [prefill]
    actions = master.on_report(decode, KvTransferStatus(generation.attempt, "receiving"), load=OVERFULL)
    assert [(node, command.attempt) for node, command in commands(actions, GenerateCommand)] == [
        (prefill, generation.attempt)
    ]
    master.on_report(decode)
    master.on_report(expected[-1], KvTransferStatus(generation.attempt, "receiving"), load=OVERFULL)
    assert (generation.route.nodes, generation.attempt.number) == (expected, 1)


@pytest.mark.parametrize(
    ("role", "load", "tokens", "core_group", "moves"),
    [
        ("prefill", replace(IDLE, decode_s=0.001, backlog_s=5), 30, None, True),
        ("prefill", replace(IDLE, decode_s=0.001), 30, None, False),
        ("decode", OVERFULL, 30, None, True),
        ("decode", OVERFULL, 30, "a", False),
        ("decode", OVERFULL, 95, None, False),
        ("decode", HALF_FULL, 30, None, False),
    ],
    ids=["prompts come", "none come", "overloaded", "shared cores", "nearly done", "within the SLO"],
)
def test_a_stream_moves_to_the_other_side_when_that_helps(role, load, tokens, core_group, moves):
    crowded = {"prefill": (IDLE, HALF_FULL), "decode": (QUEUEING, IDLE)}[role]
    master, *nodes = pair(*crowded, core_group)
    generation = master.submit(200, 100)
    (source,) = generation.route.nodes
    (target,) = {*nodes} - {source}
    master.on_report(target)
    output = [SampledToken(generation.attempt, 200 + number, 7) for number in range(tokens)]
    migrations = commands(
        master.on_report(source, AttemptStarted(generation.attempt), *output, load=load), MigrateCommand
    )
    assert (source.role, len(migrations)) == (role, moves)
    for _, migrate in migrations:
        master.on_report(target, KvTransferStatus(migrate.successor, "ready"))
        assert (generation.route.nodes, target.shedding) == ([target], False)


@pytest.mark.parametrize(
    ("backlog_s", "options", "moves"),
    [
        (5, {}, True),
        (1, {}, False),
        (5, {"core_group": "a"}, False),
        (5, {"local_prefill": LocalPrefillMode.NEVER}, False),
    ],
    ids=["a long backlog", "a short one", "shared cores", "a strict split"],
)
def test_a_node_without_prompts_takes_the_last_in_line_from_a_busy_one_but_only_once(backlog_s, options, moves):
    master, prefill, decode = pair(decode=QUEUEING, **options)
    first, last = master.submit(200, 100), master.submit(200, 100, now=0.1)
    assert first.route.prefiller is last.route.prefiller is prefill
    queued = AttemptQueued(first.attempt), AttemptQueued(last.attempt)
    master.on_report(prefill, *queued, load=replace(IDLE, backlog_s=backlog_s), now=1)
    master.on_report(decode, now=1)
    assert (first.route.prefiller, last.route.prefiller) == (prefill, decode if moves else prefill)
    if moves:
        master.on_report(master.join("prefill"), now=1)
        assert first.route.prefiller is prefill, "the backlog that the master knows of is from before the move"
        master.dispatcher.cancel([first])
        master.on_report(decode, AttemptQueued(last.attempt), load=replace(IDLE, backlog_s=5), now=2)
        master.on_report(prefill, now=2)
        assert roles(last) == "decode"


@pytest.mark.parametrize(
    ("decode", "now", "is_held"), [(HALF_FULL, 1, True), (IDLE, 1, False), (HALF_FULL, 9.8, False)]
)
def test_a_first_token_waits_for_a_slow_decoder_if_the_ttft_slo_allows(decode, now, is_held):
    master, prefill, decoder = pair(decode=decode, local_prefill=LocalPrefillMode.NEVER)
    attempt = master.submit(200, 100).attempt
    first = master.on_report(prefill, SampledToken(attempt, 200, 7), now=now)
    second = master.on_report(decoder, KvTransferStatus(attempt, "ready"), now=now + 0.125)
    assert (delivered(first), delivered(second)) == (([], [7]) if is_held else ([7], []))
    ((_, command),) = commands(second, GenerateCommand)
    assert command.scheduling.silent_s == pytest.approx(0 if is_held else 0.125)


@pytest.mark.parametrize(
    ("happen", "outputs"),
    [
        (lambda dispatcher, generation: dispatcher.tick(1.5), 0),
        (lambda dispatcher, generation: dispatcher.tick(2.1), 1),
        (lambda dispatcher, generation: dispatcher.leave(generation.route.decoder), 1),
        (lambda dispatcher, generation: dispatcher.cancel([generation], shutting_down()), 2),
        (lambda dispatcher, generation: dispatcher.cancel([generation]), 0),
    ],
    ids=["soon", "too long", "the decoder is lost", "an error", "the client is gone"],
)
def test_a_held_token_is_neither_lost_nor_overtaken(happen, outputs):
    master, prefill, _ = pair(decode=HALF_FULL, local_prefill=LocalPrefillMode.NEVER)
    generation = master.submit(200, 100)
    master.on_report(prefill, SampledToken(generation.attempt, 200, 7), now=1)
    happen(master.dispatcher, generation)
    items = delivered(master.actions())
    assert (len(items), items[:1]) == (outputs, [7][:outputs])
