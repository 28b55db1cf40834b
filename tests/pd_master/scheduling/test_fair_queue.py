from collections import Counter
from dataclasses import replace

import pytest

from baton_common.protocol.messages import GenerateCommand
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
