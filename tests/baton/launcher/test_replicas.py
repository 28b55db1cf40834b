"""Layouts, devices, memory and hosts, as the launcher assigns them."""

import pytest

from baton.launcher.children import ChildSpec
from baton.launcher.on_ray.commands import RankAllocation, RayHostInfo, rank_commands
from baton.launcher.on_ray.placement import Raylet, RayNodeDemand, RayResources, place
from baton.launcher.placement.cluster_layout import ReplicaPlacer
from baton.launcher.placement.kv_memory import kv_share
from baton.launcher.placement.local_hosts import divide_memory
from baton.launcher.replicas import NoHostCapacity, SupervisedNode
from baton.launcher.settings import RayPlacementStrategy, RoleParallelSettings
from baton_common.errors import SetupError
from baton_common.protocol.messages import Address
from baton_common.settings import NodeSettings

PAIR = {"prefill": 1, "decode": 1}


def replicas_of(counts, per_role=RoleParallelSettings(), **settings):  # noqa: B008
    return ReplicaPlacer(NodeSettings(**settings), per_role).add_replicas([], counts)


def test_a_roles_tp_and_pp_default_to_those_of_all_nodes():
    replicas = replicas_of(PAIR | {"unified": 1}, RoleParallelSettings(prefill_tp=4, decode_pp=1), tp=2, pp=3)
    assert [(replica.settings.tp, replica.settings.pp) for replica in replicas] == [(4, 3), (2, 1), (2, 3)]


def test_devices_are_assigned_round_robin_and_a_later_node_gets_the_least_used():
    layout = ReplicaPlacer(NodeSettings(devices="cuda:0, cuda:1,cuda:2"), RoleParallelSettings(prefill_tp=2))
    replicas = layout.add_replicas([], {"prefill": 2, "decode": 2})
    assert [replica.settings.devices for replica in replicas] == ["cuda:0,cuda:1", "cuda:2,cuda:0", "cuda:1", "cuda:2"]
    del replicas[2]
    assert [replica.devices for replica in layout.add_replicas(replicas, {"prefill": 2, "decode": 2})] == [["cuda:1"]]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"devices": "cpu,"}, "--devices takes names"),
        ({"tp": 2, "tp_master_addr": "127.0.0.1:29500"}, "give --tp-master-addr only a host"),
        ({"advertise": "127.0.0.1:9000"}, "give --advertise only a host"),
    ],
)
def test_settings_that_two_nodes_cannot_have(settings, complaint):
    with pytest.raises(SetupError, match=complaint):
        ReplicaPlacer(NodeSettings(**settings), RoleParallelSettings()).check(PAIR)


@pytest.mark.parametrize(
    ("devices", "utilizations"),
    [(None, [0.3] * 3), ("cuda:0,cuda:1,cuda:2", [0.9] * 3), ("cuda,cuda:1,cuda:0", [0.45, 0.9, 0.45])],
)
def test_a_gpu_is_divided_among_the_nodes_that_are_on_it(devices, utilizations):
    replicas = replicas_of({"unified": 3}, devices=devices)
    assert [each.gpu_memory_utilization for each in divide_memory(replicas, replicas, [])] == pytest.approx(
        utilizations
    )


def test_a_node_on_a_gpu_takes_no_share_of_the_hosts_memory():
    replicas = replicas_of({"unified": 3}, devices="cpu,cuda:0")
    assert divide_memory(replicas, replicas, [])[0].kv_memory_fraction == 0.25


def test_pools_that_come_later_never_add_up_to_more_than_there_is():
    held = [0.25, 0.25]
    for _ in range(8):
        held.append(kv_share(NodeSettings(), held, 1, len(held) + 1))
    assert held[2:4] == [0.5 / 3, 0.5 / 4]
    assert sum(held) < 1
    assert kv_share(NodeSettings(kv_memory_fraction=1), [0.5], 1, 2) == 0.5, "a node that starts again"
    with pytest.raises(NoHostCapacity, match="100% of their host's free memory"):
        kv_share(NodeSettings(kv_memory_fraction=1), [0.5, 0.5], 1, 3)
    assert kv_share(NodeSettings(kv_memory_fraction=1, kv_tokens=64), [0.5, 0.5], 1, 3) > 0


def hosts(*rooms):
    return {Raylet(name, name, room): room for name, room in zip("abcd", rooms, strict=False)}


def placed(cpus, layouts, placement=RayPlacementStrategy.PACK, **options):
    shapes = [RayNodeDemand([RayResources(cpus=1)] * (tp * pp), tp, **options) for tp, pp in layouts]
    nodes = place(shapes, hosts(*(RayResources(cpus=count) for count in cpus)), placement)
    return ["".join(raylet.id for raylet in node) for node in nodes]


@pytest.mark.parametrize(
    ("cpus", "layouts", "expected"),
    [
        ([1, 4], [(2, 2)], ["bbbb"]),
        ([3, 3], [(2, 2)], ["aabb"]),
        ([3, 1], [(2, 2)], ["aaab"]),
        ([1, 2, 1, 2], [(4, 1)], ["bbdd"]),
        ([4, 4], [(2, 1), (2, 1)], ["aa", "bb"]),
        ([2, 1], [(1, 1), (2, 1)], ["b", "aa"]),
    ],
)
def test_a_group_is_packed_on_as_few_hosts_as_hold_it(cpus, layouts, expected):
    assert placed(cpus, layouts) == expected


def test_a_group_is_spread_or_pinned_on_request():
    assert placed([8, 2], [(2, 2)], RayPlacementStrategy.SPREAD) == ["abab"]
    assert placed([8], [(2, 1)], RayPlacementStrategy.SPREAD) == ["aa"]
    assert placed([8, 1], [(2, 1)], first_address="b") == ["ba"]


def test_too_few_resources_are_told_in_numbers():
    shape = RayNodeDemand([RayResources(gpus=1, cpus=2)] * 2, tp=2)
    complaint = "2 more ranks need 4 CPUs and 2 GPUs, but .* 8 CPUs on a, 3 CPUs and 4 GPUs on b free"
    with pytest.raises(NoHostCapacity, match=complaint):
        place([shape], hosts(RayResources(cpus=8), RayResources(gpus=4, cpus=3)), RayPlacementStrategy.PACK)


def test_a_rank_sees_its_nodes_gpus_on_its_host_and_takes_its_own():
    a, b = hosts(RayResources(4, 16), RayResources(4, 4))
    allocations = [
        RankAllocation(host, RayResources(1, 1), "cuda", host.address, 0, 2 * (host == a)) for host in (a, a, b)
    ]
    host_infos = [RayHostInfo("", "", 8, [gpu]) for gpu in "312"]
    replica = SupervisedNode("decode", NodeSettings(tp=3))

    def command(role, settings, flags):
        return ChildSpec(role, [*flags, settings.devices, settings.cores, settings.tp_master_addr], {})

    children = rank_commands(replica, allocations, host_infos, Address("a", 5), command)
    assert [child.environment["CUDA_VISIBLE_DEVICES"] for child in children] == ["3,1", "3,1", "2"]
    assert [child.arguments for child in children] == [
        [f"--rank={rank}", "cuda:0,cuda:1,cuda:0", cores, "a:5"] for rank, cores in enumerate([6, 6, 4])
    ]
