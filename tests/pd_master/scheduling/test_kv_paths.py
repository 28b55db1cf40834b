"""KV ports that fall silent, with the test as the nodes that probe them."""

import itertools

import pytest

from baton_common.protocol.messages import (
    AbortCommand,
    Address,
    AttemptStarted,
    GenerateCommand,
    KvPortProbeResult,
    KvTransferStatus,
    MigrateCommand,
    ProbeKvPorts,
    RankProcessInfo,
    SampledToken,
)
from pd_master.scheduling.actions import KvPathDownEvent, KvPathUpEvent
from pd_master.scheduling.phases import DispatchPhase
from tests.support.master import DRAINING, Master, commands


class ProbedMaster(Master):
    """Its nodes report and probe once a second."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.now = 0
        self.silent = set()  # the (source, target) pairs whose probes time out

    def run(self, seconds, frozen=()):
        """Returns all actions. A frozen node does not report, and probes from or to it fail."""
        seen = []
        for _ in range(seconds):
            self.now += 1
            nodes = {node.info.id: node for node in self.dispatcher.registry}
            for node in [node for node in nodes.values() if node not in frozen]:
                seen += self.on_report(node, load=node.load, now=self.now)
            self.dispatcher.tick(self.now)
            while actions := self.actions():
                seen += actions
                for source, probe in commands(actions, ProbeKvPorts):
                    path = source, nodes[probe.node]
                    error = "timed out" if path in self.silent or set(path) & set(frozen) else None
                    self.dispatcher.on_probe_result(source, KvPortProbeResult(probe.node, error), self.now)
        return seen

    def silence(self, target):
        self.silent |= {(source, target) for source in self.dispatcher.registry}


@pytest.fixture
def master():
    return ProbedMaster()


def test_all_that_are_bound_for_a_silent_port_go_elsewhere_at_once_and_it_is_taken_back(master):
    prefill, silent, healthy = master.join("prefill"), master.join("decode"), master.join("decode")
    master.silence(silent)
    generations = [master.submit() for _ in range(8)]
    assert {each.route.decoder for each in generations} == {silent, healthy}

    assert KvPathDownEvent(prefill, silent, "timed out") in master.run(5)
    generations += [master.submit() for _ in range(8)]
    assert [each.route.nodes for each in generations] == [[prefill, healthy]] * 16
    assert (silent.kv_reachable, healthy.kv_reachable) == (False, True)

    master.silent.clear()
    assert KvPathUpEvent(prefill, silent) in master.run(1)
    assert (silent.kv_reachable, master.submit().route.nodes) == (True, [prefill, silent])


def test_an_idle_cluster_finds_a_silent_port_and_its_only_decode_node_then_needs_no_transfer(master):
    _, decode = master.join("prefill"), master.join("decode")
    master.run(7)
    master.silence(decode)
    master.run(10)
    assert (decode.kv_reachable, master.submit().route.nodes) == (False, [decode])


def test_a_node_with_a_silent_port_prefills_prompts_itself_once_the_others_are_full(master):
    prefill, silent, healthy = master.join("prefill"), master.join("decode"), master.join("decode")
    master.silence(silent)
    master.run(5)
    assert [master.submit(600).route.nodes for _ in range(2)] == [[prefill, healthy], [silent]]


def test_a_path_that_fails_from_one_sender_is_avoided_by_that_sender_alone(master):
    cut_off, other, first, second = (master.join(role) for role in ("prefill", "prefill", "decode", "decode"))
    master.silent.add((cut_off, first))
    master.run(15)
    routes = {tuple(master.submit().route.nodes) for _ in range(20)}
    assert (cut_off, first) not in routes
    assert {node for route in routes for node in route} == {cut_off, other, first, second}
    assert (first.kv_reachable, first.unreachable_from) == (True, {cut_off})

    master.dispatcher.leave(cut_off)
    assert not first.unreachable_from


@pytest.mark.parametrize("end", [0, 1], ids=["sender", "receiver"])
def test_a_host_that_stalls_is_no_silent_path(master, end):
    nodes = master.join("prefill"), master.join("decode")
    generation = master.submit()
    actions = master.run(2) + master.run(60, frozen=[nodes[end]]) + master.run(5)
    assert not [action for action in actions if isinstance(action, KvPathDownEvent)]
    assert generation.attempt.number == 0


def test_a_probe_that_has_not_reached_its_node_counts_for_nothing(master):
    nodes = master.join("prefill"), master.join("decode")
    for now in range(1, 20):
        for node in nodes:
            master.on_report(node, now=now)
        master.dispatcher.tick(now)
    assert all(node.kv_reachable for node in nodes)


def test_a_path_that_passes_probes_but_no_transfer_is_left_unused_for_a_while(master):
    prefill, decode = master.join("prefill"), master.join("decode")
    generations = [master.submit() for _ in range(5)]
    for generation in generations[:2]:
        master.on_report(prefill, KvTransferStatus(generation.attempt, "broken"), now=master.now)
    master.run(30)
    assert [each.phase for each in generations[2:]] == [DispatchPhase.PREFILLING] * 3, (
        "those two may have had one cause"
    )

    master.on_report(prefill, KvTransferStatus(generations[2].attempt, "broken"), now=master.now)
    assert [each.route.nodes for each in generations] == [[decode]] * 5
    master.run(29)
    assert not decode.kv_reachable
    master.run(2)
    assert decode.kv_reachable


@pytest.mark.parametrize("has_other", [True, False])
def test_a_drain_migrates_its_streams_past_a_silent_port_or_without_their_kv(master, has_other):
    source, generation = master.join("decode"), master.submit()
    master.on_report(source, AttemptStarted(generation.attempt), SampledToken(generation.attempt, 3, 41))
    master.silence(silent := master.join("decode"))
    ((_, migrate),) = commands(master.on_report(source, load=DRAINING), MigrateCommand)
    if has_other:
        master.join("decode", kv_address=Address("other", 1))
    actions = master.run(5)
    assert (silent, AbortCommand(migrate.successor)) in commands(actions, AbortCommand)
    assert [migrate.address.host for _, migrate in commands(actions, MigrateCommand)] == ["other"] * has_other
    assert [node for node, _ in commands(actions, GenerateCommand)] == [silent] * (not has_other)


def test_a_probe_names_every_rank_and_goes_to_no_node_without_a_port(master):
    ranks = tuple(RankProcessInfo("h", 1, "cpu", (0, 1), 0, Address("h", port)) for port in (1, 2))
    prefill, _ = master.join("prefill"), master.join("decode", id="wide", pipeline=(ranks,))
    master.join("unified", id="portless", kv_address=Address("", 0))
    probes = commands(master.run(20), ProbeKvPorts)
    assert {(source.info.id, probe.node, len(probe.addresses)) for source, probe in probes} == {
        (prefill.info.id, "wide", 2),
        ("wide", prefill.info.id, 1),
    }


def test_the_probes_of_a_large_cluster_grow_with_its_nodes_and_not_with_their_pairs(master):
    prefillers, decoders = ([master.join(role) for _ in range(50)] for role in ("prefill", "decode"))
    assert len(commands(master.run(10), ProbeKvPorts)) == 2 * 100

    master.silent = set(itertools.product(prefillers, decoders[:1]))
    master.run(15)
    assert decoders[0].unreachable_from == set(prefillers)
    assert len(commands(master.run(10), ProbeKvPorts)) <= 2 * 100 + 10

    master.silent.clear()
    master.run(1)
    assert not decoders[0].unreachable_from
