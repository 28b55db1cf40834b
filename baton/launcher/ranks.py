"""A node command's place among the ranks of its node, and the others if it starts them itself."""

import os
import select
import socket
import threading
from dataclasses import replace
from typing import Any, NoReturn

from baton.flags import to_arguments, to_environment, variable_name
from baton.launcher.children import ChildProcess, ChildSpec
from baton.launcher.parent_watch import say_last_words
from baton_common.errors import SetupError
from baton_common.net.listeners import kv_addresses, listen, local_address, parse_address
from baton_common.protocol.messages import Address
from baton_common.settings import GPU_UTILIZATION, NodeSettings, SecuritySettings
from model_engine.backends import device_of, require_torch
from model_engine.parallel.shard_layout import ShardLayout
from node_runtime.group.rendezvous import RankLaunch

_FLAG = "--tp-master-addr"
_SEVERAL_RANKS = "A node with --tp or --pp"
_ending = threading.Lock()


def one_rank(rank: int, settings: NodeSettings, security: SecuritySettings, descriptor: int | None) -> RankLaunch:
    """Someone else starts the others."""
    if rank >= settings.ranks:
        raise SetupError(f"--rank is {rank}, but --tp and --pp make only ranks 0 to {settings.ranks - 1}.")
    place, address = ShardLayout(settings.tp, settings.pp, rank), _rendezvous(settings)
    if settings.ranks > 1:
        if not address.port:
            raise SetupError(f"--rank needs {_FLAG} HOST:PORT, the same for all ranks, on the host of rank 0.")
        require_torch(_SEVERAL_RANKS)
    if rank or settings.ranks == 1:
        return RankLaunch(place, address, None, _end)
    listener = listen(address, _FLAG, security) if descriptor is None else socket.socket(fileno=descriptor)
    return RankLaunch(place, address, listener, _end)


def all_ranks(
    command: str, settings: NodeSettings, security: SecuritySettings, *groups: Any
) -> tuple[RankLaunch, NodeSettings]:
    """This process is the leader, and the others are its children. Returns the leader's own settings too."""
    place = ShardLayout(settings.tp, settings.pp, settings.ranks - settings.tp)
    if place.ranks == 1:
        return RankLaunch(place, Address("", 0), None, _end), settings
    require_torch(_SEVERAL_RANKS)
    # The devices are chosen once, so that the ranks agree and do not each try every GPU.
    settings = replace(settings, devices=",".join(device_of(settings, rank) for rank in range(place.ranks)))
    listener = listen(_rendezvous(settings), _FLAG, security)
    address, children = local_address(listener), list[ChildProcess]()
    settings = replace(settings, tp_master_addr=str(address))
    for offset, rank in enumerate((rank for rank in range(place.ranks) if rank != place.rank), 1):
        own = *groups, _share_of(settings, rank, offset), security
        inherited = [] if rank else [listener.fileno()]
        arguments = [*to_arguments(*own), f"--rank={rank}", *(f"--rendezvous-fd={each}" for each in inherited)]
        environment = {**to_environment(*own), variable_name("probe_listen"): None}
        children.append(ChildProcess(ChildSpec(command, arguments, environment, inherited)))
    threading.Thread(target=_end_with, args=(children,), name="ranks", daemon=True).start()
    if place.rank:
        listener.close()
    return RankLaunch(place, address, None if place.rank else listener, _end), _share_of(settings, place.rank, 0)


def _rendezvous(settings: NodeSettings) -> Address:
    return parse_address(settings.tp_master_addr or "127.0.0.1", _FLAG)


def _share_of(node: NodeSettings, rank: int, offset: int) -> NodeSettings:
    """Of the node's memory, and of the KV ports from the one that it was given."""
    advertised, local = (str(each._replace(port=each.port and each.port + offset)) for each in kv_addresses(node))
    devices = [device_of(node, each) for each in range(node.ranks)]
    sharers, utilization = devices.count(devices[rank]), node.gpu_memory_utilization
    if sharers > 1:
        utilization = (GPU_UTILIZATION if utilization is None else utilization) / sharers
    fraction = node.kv_memory_fraction / sharers
    return replace(
        node, advertise=advertised, kv_listen=local, kv_memory_fraction=fraction, gpu_memory_utilization=utilization
    )


def _end_with(children: list[ChildProcess]) -> None:
    """A rank that ends before it has met the leader would otherwise be waited for."""
    while children:
        child = select.select(children, [], [])[0][0]
        children.remove(child)
        if (ended := child.wait()).status:
            _end(ended.reason)


def _end(trouble: str | None) -> NoReturn:
    _ending.acquire()  # for good, so that only the first cause is told
    if trouble is not None:
        say_last_words(trouble)
    os._exit(0 if trouble is None else 1)
