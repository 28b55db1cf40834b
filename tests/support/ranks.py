"""A node's other ranks as threads of the test, on real links and gloo. Processes would each take seconds to start."""

import socket
import sys
import threading
import weakref
from contextlib import suppress

from common.errors import SetupError
from common.messages import Address
from common.settings import SecuritySettings
from model_engine.parallel.place import Place
from model_engine.shard import Shard
from node_runtime.group.follower import Follower
from node_runtime.group.leader import Group
from node_runtime.group.meeting import Meeting, Seat
from node_runtime.group.protocol import Hello
from node_runtime.inbox import Inbox
from tests.support.transfers import dock


def threaded_ranks(owner, checkpoint, settings):
    """The leader's crew and followers, which end with `owner`."""
    listener = socket.create_server(("127.0.0.1", 0))
    address, leader = Address(*listener.getsockname()), settings.ranks - settings.tp

    def arrive(rank, end):
        seat = Seat(Place(settings.tp, settings.pp, rank), address, None if rank else listener, end)
        return seat, Meeting(seat, SecuritySettings()), Hello(rank, "", 0, address, {})

    def follow(rank):
        seat, meeting, hello = arrive(rank, lambda _: follower.inbox.post(sys.exit))
        follower = Follower(seat, meeting.join(hello))
        with suppress(SystemExit, SetupError):
            follower.set_up(Shard(checkpoint, settings, meeting.crew("cpu")), dock())
            follower.run()

    for rank in {*range(settings.ranks)} - {leader}:
        threading.Thread(target=follow, args=(rank,), daemon=True).start()
    seat, meeting, hello = arrive(leader, lambda _: None)
    group = Group(seat, meeting.gather(hello), Inbox())
    weakref.finalize(owner, group.dismiss)
    return meeting.crew("cpu"), group
