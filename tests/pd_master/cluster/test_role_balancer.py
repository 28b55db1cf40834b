from collections import Counter
from dataclasses import replace

import pytest

from baton_common.protocol.messages import SwitchRoleCommand
from tests.support.master import IDLE, Master, commands


def run(master, seconds, prompts, streams, start=0):
    """`prompts` and `streams` give the demand, in busy nodes. Returns the number of prefill nodes after each switch."""
    nodes, history = list(master.dispatcher.registry), []
    for now in range(start, start + seconds):
        roles = Counter(node.info.role for node in nodes)
        for node in nodes:
            role = node.info.role
            prefill_s = node.load.prefill_s + (role != "decode") * prompts(now) / roles[role]
            decode_s = (role != "prefill") * streams(now) / roles[role] * 0.23
            master.on_report(node, load=replace(IDLE, prefill_s=prefill_s, decode_s=decode_s), now=now)
        master.dispatcher.tick(now)
        for node, command in commands(master.actions(), SwitchRoleCommand):
            master.on_report(node, load=node.load, now=now, role=command.role)
            history.append(sum(each.info.role == "prefill" for each in nodes))
    return history


def cluster(*roles, **settings):
    master = Master(**settings)
    for role in roles:
        master.join(role)
    return master


def test_nodes_follow_the_load_and_each_role_keeps_one():
    master = cluster(*["prefill", "decode"] * 3, auto_balance=True)
    assert run(master, 200, lambda _: 4.5, lambda _: 0.2) == [4, 5]
    assert run(master, 300, lambda _: 0, lambda _: 9, start=200) == [4, 3, 2, 1]


@pytest.mark.parametrize(
    ("prompts", "streams"),
    [(lambda _: 0.6, lambda _: 0), (lambda now: 2 + now % 4 // 2, lambda now: 3 - now % 4 // 2)],
    ids=["light", "flickering"],
)
def test_a_light_or_flickering_load_switches_no_role(prompts, streams):
    assert run(cluster(*["prefill", "decode"] * 3, auto_balance=True), 300, prompts, streams) == []


@pytest.mark.parametrize(
    ("roles", "wanted"),
    [(["prefill", "decode", "decode"], (5, 2, 0)), (["unified", "unified"], (0, 0, 6))],
    ids=["split", "unified"],
)
def test_the_wanted_nodes_are_known_without_auto_balance(roles, wanted):
    master = cluster(*roles)
    assert run(master, 200, lambda _: 3, lambda _: 1) == []
    assert tuple(master.dispatcher.balancer.wanted().values()) == wanted
