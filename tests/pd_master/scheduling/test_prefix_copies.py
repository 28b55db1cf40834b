from dataclasses import replace

import pytest

from baton_common.protocol.messages import (
    AbortCommand,
    CopyPrefixCommand,
    GenerateCommand,
    KvTransferStatus,
    SampledToken,
)
from baton_common.protocol.prefix_hash import PageHashes, stored_name
from tests.support.master import IDLE, Master, commands

PREFIX = tuple(range(1, 501))
HASHES = tuple(PageHashes("").of(PREFIX, 10))
BUSY = replace(IDLE, backlog_s=100)


def pulling(**info):
    """A burst of two prompts, whose prefix only a node with a long queue has."""
    master = Master()
    holder, idle = master.join("unified"), master.join("unified", **info)
    master.on_report(holder, load=BUSY, cached=HASHES)
    for _ in range(2):
        master.submit(520, begins=PREFIX)
    return master, holder, idle, master.actions()


def test_a_burst_waits_for_one_pull_of_its_prefix():
    master, holder, idle, actions = pulling()
    ((source, copy),) = commands(actions, CopyPrefixCommand | GenerateCommand)
    assert (source, copy.token_ids) == (holder, PREFIX)
    actions = master.on_report(idle, KvTransferStatus(copy.attempt, "ready", 1), cached=HASHES)
    assert [(node, type(each)) for node, each in commands(actions, object)] == [(idle, GenerateCommand)] * 2


@pytest.mark.parametrize("info", [{"numerics": "other"}, {"page_size": 5}, {"caching": False}], ids=str)
def test_a_node_pulls_nothing_that_it_could_not_use_or_that_could_change_its_answers(info):
    *_, actions = pulling(**info)
    assert [type(command) for _, command in commands(actions, object)] == [GenerateCommand] * 2


@pytest.mark.parametrize("fault", ["lost", "slow"])
def test_prompts_are_computed_if_their_pull_fails(fault):
    master, holder, idle, _ = pulling()
    master.dispatcher.leave(holder) if fault == "lost" else master.dispatcher.tick(5)
    actions = master.actions()
    assert [node for node, _ in commands(actions, GenerateCommand)] == [idle] * 2
    assert idle in [node for node, _ in commands(actions, AbortCommand)]


def test_a_prompt_goes_to_the_node_that_has_its_prefix_on_disk():
    master = Master()
    _, second = master.join("unified"), master.join("unified")
    master.on_report(second, cached=tuple(map(stored_name, HASHES)))
    assert master.submit(520, begins=PREFIX).route.decoder is second


@pytest.mark.parametrize(
    ("off", "target_load", "copies"), [(False, IDLE, 1), (True, IDLE, 0), (False, replace(IDLE, transfers=1), 0)]
)
def test_a_long_stream_is_replicated_to_another_host_while_the_link_is_idle(off, target_load, copies):
    master = Master(no_kv_replication=off)
    node = master.join("unified")
    stream = master.submit(500, 100, begins=PREFIX)
    master.join("unified", target_load), master.join("unified", target_load, host="far", kv_address=("far", 1))
    sent = []
    for position in range(500, 530):
        cached = tuple(PageHashes("").of([*PREFIX, *[9] * (position - 500)], 10))
        actions = master.on_report(node, SampledToken(stream.attempt, position, 9), cached=cached, now=position)
        sent += [(position, copy.address, len(copy.token_ids)) for _, copy in commands(actions, CopyPrefixCommand)]
    assert sent == [(519, ("far", 1), 510)] * copies
