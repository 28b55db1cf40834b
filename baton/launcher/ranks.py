"""Sets up the ranks of a node with --tp or --pp: either this process is one given rank, or it starts them all."""

import os
import select
import socket
import threading
from dataclasses import replace
from typing import Any, NoReturn

from baton.flags import to_arguments, to_environment, variable_name
from baton.launcher.children import ChildProcess, ChildSpec
from baton.launcher.parent_watch import report_exit_reason
from baton_common.errors import SetupError
from baton_common.net.listeners import kv_addresses, listen, local_address, parse_address
from baton_common.protocol.messages import Address
from baton_common.settings import NodeSettings, SecuritySettings
from model_engine.backends import device_of, require_torch
from model_engine.parallel.shard_layout import ShardLayout
from node_runtime.group.rendezvous import RankLaunchInfo

_FLAG = "--tp-master-addr"
_SEVERAL_RANKS = "A node with --tp or --pp"
_exit_lock = threading.Lock()


def one_rank(rank: int, settings: NodeSettings, security: SecuritySettings, descriptor: int | None) -> RankLaunchInfo:
    """Runs this process as the given rank. The operator or Ray starts the other ranks."""
    if rank >= settings.ranks:
        raise SetupError(f"--rank is {rank}, but --tp and --pp make only ranks 0 to {settings.ranks - 1}.")
    shard, address = ShardLayout(settings.tp, settings.pp, rank), _rendezvous(settings)
    if settings.ranks > 1:
        if not address.port:
            raise SetupError(f"--rank needs {_FLAG} HOST:PORT, the same for all ranks, on the host of rank 0.")
        require_torch(_SEVERAL_RANKS)
    if rank or settings.ranks == 1:
        return RankLaunchInfo(shard, address, None, _exit)
    listener = listen(address, _FLAG, security) if descriptor is None else socket.socket(fileno=descriptor)
    return RankLaunchInfo(shard, address, listener, _exit)


def all_ranks(
    command: str, settings: NodeSettings, security: SecuritySettings, *groups: Any
) -> tuple[RankLaunchInfo, NodeSettings]:
    """Makes this process the leader, and starts the other ranks as its children. Also returns its own settings."""
    shard = ShardLayout(settings.tp, settings.pp, settings.ranks - settings.tp)
    if shard.ranks == 1:
        return RankLaunchInfo(shard, Address("", 0), None, _exit), settings
    require_torch(_SEVERAL_RANKS)
    # The devices are chosen once, so that the ranks agree and do not each try every GPU.
    settings = replace(settings, devices=",".join(device_of(settings, rank) for rank in range(shard.ranks)))
    listener = listen(_rendezvous(settings), _FLAG, security)
    address, children = local_address(listener), list[ChildProcess]()
    settings = replace(settings, tp_master_addr=str(address))
    for offset, rank in enumerate((rank for rank in range(shard.ranks) if rank != shard.rank), 1):
        own = *groups, _rank_settings(settings, rank, offset), security
        inherited = [] if rank else [listener.fileno()]
        arguments = [*to_arguments(*own), f"--rank={rank}", *(f"--rendezvous-fd={each}" for each in inherited)]
        environment = {**to_environment(*own), variable_name("probe_listen"): None}
        children.append(ChildProcess(ChildSpec(command, arguments, environment, inherited)))
    threading.Thread(target=_watch_ranks, args=(children,), name="ranks", daemon=True).start()
    if shard.rank:
        listener.close()
    return RankLaunchInfo(shard, address, None if shard.rank else listener, _exit), _rank_settings(
        settings, shard.rank, 0
    )


def _rendezvous(settings: NodeSettings) -> Address:
    return parse_address(settings.tp_master_addr or "127.0.0.1", _FLAG)


def _rank_settings(node: NodeSettings, rank: int, offset: int) -> NodeSettings:
    """One rank's settings: its share of the node's memory, and the KV port that is `offset` above the node's."""
    advertised, local = (str(each._replace(port=each.port and each.port + offset)) for each in kv_addresses(node))
    devices = [device_of(node, each) for each in range(node.ranks)]
    sharers, utilization = devices.count(devices[rank]), node.gpu_memory_utilization
    if sharers > 1:
        utilization = node.gpu_share / sharers
    node = replace(node, kv_memory_fraction=node.kv_memory_fraction / sharers, gpu_memory_utilization=utilization)
    return replace(node, advertise=advertised, kv_listen=local)


def _watch_ranks(children: list[ChildProcess]) -> None:
    """Exits when a child rank fails. The leader would otherwise wait for a rank that died before the rendezvous."""
    while children:
        child = select.select(children, [], [])[0][0]
        children.remove(child)
        if (ended := child.wait()).status:
            _exit(ended.reason)


def _exit(reason: str | None) -> NoReturn:
    _exit_lock.acquire()  # never released, so that only the first exit reason is reported
    if reason is not None:
        report_exit_reason(reason)
    os._exit(0 if reason is None else 1)
