"""Sends KV to another node, on a thread for each transfer: reserve pages there, have every rank send, and commit."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import as_completed
from functools import partial
from typing import Literal, Protocol, TypeAlias

from baton_common.errors import first_line
from baton_common.protocol.codec import ProtocolError
from baton_common.protocol.messages import Address, MediaItem
from kv_transfer import protocol
from kv_transfer.manifest import KvHeadManifest
from kv_transfer.protocol import CancelKvMessage, CommitKvMessage, KvTransferContents, ReserveKvMessage, TransferReply
from kv_transfer.send.outgoing_kv import OutgoingKv
from kv_transfer.send.rank_sender import Checksums, KvDestination, KvDialer, RankKvSender, RankKvSendHandle
from kv_transfer.transport import rpc
from model_engine.cache.block_manager import BlockTable
from model_engine.cache.kv_pool import KvStorage

logger = logging.getLogger(__name__)

SendStatus: TypeAlias = Literal["granted", "committed", "busy", "broken"]
Notify: TypeAlias = Callable[[SendStatus], None]
CreateSender: TypeAlias = Callable[[ReserveKvMessage, OutgoingKv, KvDestination, Notify], "KvSender"]


class KvSender:
    def __init__(
        self,
        request: ReserveKvMessage,
        outgoing: OutgoingKv,
        destination: KvDestination,
        notify: Notify,
        kv_endpoint: KvDialer,
        followers: Iterable[RankKvSendHandle] = (),
    ) -> None:
        self._request = request
        self._outgoing = outgoing
        self._destination = destination
        self._notify = notify  # called on the sender's thread
        self._kv_endpoint = kv_endpoint
        self._rank_senders = [RankKvSender(outgoing, kv_endpoint), *followers]

    def start(self) -> None:
        threading.Thread(target=self._run, name="kv-sender", daemon=True).start()

    def offer(self, computed: int) -> None:
        """Lets the ranks send the first `computed` positions. Once that is all of them, the transfer commits."""
        for rank_sender in self._rank_senders if computed > self._outgoing.computed else ():
            rank_sender.offer(computed)

    def release(self) -> None:
        for rank_sender in self._rank_senders:
            rank_sender.release()

    def _run(self) -> None:
        try:
            reply = self._transfer()
            if reply.outcome == "refused":
                raise ProtocolError(reply.reason)
            self._notify(reply.outcome)
        except Exception as error:  # rpyc raises the peer's errors, of any type
            if not self._outgoing.released:
                logger.warning("the transfer to %s broke: %r", self._destination.address, first_line(error))
                self._notify("broken")

    def _transfer(self) -> TransferReply:
        with self._kv_endpoint.dial(self._destination, protocol.CONTROL) as control, rpc.client(control) as call:
            grant = protocol.REPLY.decode(call("reserve", protocol.RESERVE.encode(self._request)))
            if grant.outcome != "granted":
                return grant
            self._notify("granted")
            try:
                commit = CommitKvMessage(grant.lease, self._request.plan, self._send(grant))
            except Exception:
                if self._outgoing.released:
                    call("cancel", protocol.CANCEL.encode(CancelKvMessage(grant.lease)))
                raise
            return protocol.REPLY.decode(call("commit", protocol.COMMIT.encode(commit)))

    def _send(self, grant: TransferReply) -> tuple[str, ...]:
        checksums = Checksums()
        for rank_sender in self._rank_senders:
            checksums |= rank_sender.send(grant, self._destination)
        for checksum in as_completed(checksums.values()):
            checksum.result()  # raises as soon as any channel breaks
        return tuple(checksums[number].result() for number in sorted(checksums))


class KvSource(Protocol):
    """The tokens whose KV is sent, and what else their hashes cover."""

    @property
    def token_ids(self) -> Sequence[int]: ...

    @property
    def kv_salt(self) -> str: ...

    @property
    def media_items(self) -> tuple[MediaItem, ...]: ...


class KvTarget(Protocol):
    @property
    def address(self) -> Address: ...

    @property
    def timeout_s(self) -> float: ...


class KvSenderFactory:
    """Prepares transfers from one node's pool. A simulation passes its own `create_sender`, which needs no sockets."""

    def __init__(
        self,
        manifest: KvHeadManifest,
        pool: KvStorage,
        numerics: Callable[[], str],
        create_sender: CreateSender,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        self._manifest, self._pool, self._numerics = manifest, pool, numerics
        self._create_sender, self._post = create_sender, post

    def create(
        self, plan: KvTransferContents, tables: list[BlockTable], first: KvSource, to: KvTarget, notify: Notify
    ) -> KvSender:
        """The sender takes over the tables, and releases them. `notify` is called on the step loop's thread."""

        def release_tables() -> None:
            for table in tables:
                table.release()

        token_ids = tuple(first.token_ids[: plan.prefixes[0].length])
        request = ReserveKvMessage(plan, self._manifest, token_ids, first.kv_salt, first.media_items, self._numerics())
        outgoing = OutgoingKv(plan, self._pool, tables, release_tables)
        destination = KvDestination(to.address, to.timeout_s)
        return self._create_sender(request, outgoing, destination, lambda status: self._post(partial(notify, status)))
