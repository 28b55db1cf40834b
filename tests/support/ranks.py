"""A node's other ranks as threads of the test, on real links and gloo. Processes would each take seconds to start."""

import socket
import sys
import threading
import weakref
from contextlib import suppress

from baton_common.errors import SetupError
from baton_common.protocol.messages import Address
from baton_common.settings import SecuritySettings
from model_engine.execution.model_shard import ModelShard
from model_engine.parallel.shard_layout import ShardLayout
from node_runtime.group.follower import FollowerRank
from node_runtime.group.leader import RankGroup
from node_runtime.group.protocol import RankHello
from node_runtime.group.rendezvous import RankLaunchInfo, Rendezvous
from node_runtime.inbox import StepLoopInbox
from tests.support.transfers import kv_endpoint


def threaded_ranks(owner, checkpoint, settings):
    """The leader's communicator and followers, which end with `owner`."""
    listener = socket.create_server(("127.0.0.1", 0))
    address, leader = Address(*listener.getsockname()), settings.ranks - settings.tp

    def arrive(rank, end):
        launch = RankLaunchInfo(ShardLayout(settings.tp, settings.pp, rank), address, None if rank else listener, end)
        return launch, Rendezvous(launch, SecuritySettings()), RankHello(rank, "", 0, address, {})

    def follow(rank):
        launch, rendezvous, hello = arrive(rank, lambda _: follower.inbox.post(sys.exit))
        follower = FollowerRank(launch, rendezvous.join(hello))
        with suppress(SystemExit, SetupError):
            follower.set_up(ModelShard(checkpoint, settings, rendezvous.comm(settings.device)), kv_endpoint(), settings)
            follower.run()

    for rank in {*range(settings.ranks)} - {leader}:
        threading.Thread(target=follow, args=(rank,), daemon=True).start()
    launch, rendezvous, hello = arrive(leader, lambda _: None)
    group = RankGroup(launch, rendezvous.gather(hello), StepLoopInbox())
    weakref.finalize(owner, group.shut_down)
    return rendezvous.comm(settings.device), group
