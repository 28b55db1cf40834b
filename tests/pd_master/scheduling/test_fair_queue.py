from collections import Counter
from dataclasses import replace

import pytest

from baton_common.protocol.messages import AbortCommand, AttemptStarted, GenerateCommand
from pd_master.errors import RequestError
from tests.support.master import IDLE, Master, commands

SLOTS = 16


def cluster(*roles, **settings):
    master = Master(**settings)
    for role in roles:
        master.join(role, replace(IDLE, room_sequences=SLOTS), max_sequences=SLOTS)
    return master


def running(generations):
    return Counter(each.log.tenant for each in generations if each.route is not None)


@pytest.mark.parametrize("roles", [["unified"], ["prefill", "decode"]])
def test_a_flood_leaves_room_and_a_newcomer_is_prefilled_before_it(roles):
    master = cluster(*roles)
    flood = [master.submit(tenant="flood") for _ in range(50)]
    assert running([*flood, master.submit(tenant="light")]) == {"flood": 14, "light": 1}
    _, *later, newcomer = [command.scheduling.priority for _, command in commands(master.actions(), GenerateCommand)]
    assert newcomer < min(later)
    master.dispatcher.cancel(flood)
    assert master.dispatcher.queued == 1


def test_tenants_that_all_want_more_come_to_hold_equal_shares():
    master = cluster("unified")
    asked = {"first": 200, "second": 40}
    generations = [master.submit(tenant=tenant) for tenant, count in asked.items() for _ in range(count)]
    for _ in range(30):
        master.dispatcher.cancel([min((each for each in generations if each.route), key=lambda each: each.id % 7)])
    assert running(generations) == {"first": 7, "second": 7}


def test_a_full_queue_refuses_only_those_who_fill_it():
    master = cluster("unified", max_queued_requests=30)
    for _ in range(30):
        master.submit(tenant="flood")
    with pytest.raises(RequestError, match="full"):
        master.submit(tenant="flood")
    assert master.submit(tenant="light").route


@pytest.mark.parametrize(
    ("choices", "room"), [([SLOTS], {"room_sequences": 0}), ([1, 1, 1], {"room_pages": 0})], ids=["wide", "grown"]
)
def test_a_newcomer_preempts_whoever_has_filled_the_node(choices, room):
    master = cluster("unified")
    (node,) = master.dispatcher.registry
    single = master.submit(tenant="single")
    *kept, youngest = flood = [master.submit(tenant="flood", choices=each) for each in choices]
    master.on_report(node, *(AttemptStarted(each.attempt) for each in (single, *flood)), load=replace(IDLE, **room))
    attempt, newcomer = youngest.attempt, master.submit(tenant="light")
    assert [command.attempt for _, command in commands(master.actions(), AbortCommand)] == [attempt]
    assert [each for each in (single, *flood, newcomer) if each.route] == [single, *kept, newcomer]
    master.dispatcher.cancel([single, newcomer])
    master.on_report(node)
    assert youngest.route


def test_a_keys_own_urgent_requests_do_not_starve_its_overdue_one():
    master = cluster("unified")
    urgent = [master.submit(tenant="flood") for _ in range(14)]
    patient = master.submit(tenant="flood", priority=1)
    for now, turns in ((1, 8), (100, 4)):
        assert patient.route is None
        for _ in range(turns):
            urgent.append(master.submit(tenant="flood", now=now))
            master.dispatcher.cancel([urgent.pop(0)])
    assert patient.route
