"""One transfer from the sender's side: reserve, send each chunk as soon as it is computed, commit.

It runs on a thread of its own, so the step loop never waits for the receiver. The thread reads the pool
but never changes it, and reads only positions that are finished. The step loop may `release` the pages at
any moment, so each chunk is checked for that after it is read and before it is sent.
"""

import logging
import socket
import threading
from collections.abc import Callable
from typing import Literal, TypeAlias

import xxhash

from common import sockets
from common.cluster_token import ClusterToken
from common.errors import first_line
from common.messages import Address
from common.settings import TransportChoice
from common.wire import ProtocolError
from kv_transfer import protocol, rpc, transports
from kv_transfer.cargo import Cargo
from kv_transfer.protocol import Cancel, Commit, Verdict

log = logging.getLogger(__name__)

Milestone: TypeAlias = Literal["granted", "committed", "busy", "broken"]


class _Cancelled(Exception):
    pass


class Sender:
    def __init__(
        self,
        cargo: Cargo,
        address: Address,
        timeout_s: float,
        notify: Callable[[Milestone], None],
        *,
        transport: TransportChoice,
        token: ClusterToken,
    ) -> None:
        self._cargo = cargo
        self._address = address
        self._timeout_s = timeout_s
        self._notify = notify  # called on the sender's thread
        self._transport = transport
        self._token = token
        self._changed = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="kv-sender", daemon=True).start()

    def offer(self, computed: int) -> None:
        """Offering all positions leads to the commit."""
        self._cargo.offer(computed)
        self._changed.set()

    def release(self) -> None:
        self._cargo.release()
        self._changed.set()

    def _run(self) -> None:
        try:
            verdict = self._transfer()
            if verdict.outcome == "refused":
                raise ProtocolError(verdict.reason)
            self._notify(verdict.outcome)
        except _Cancelled:
            pass
        except Exception as error:  # rpyc raises the peer's errors, of any type
            if not self._cargo.released:
                log.warning("the transfer to %s broke: %r", self._address, first_line(error))
            self._notify("broken")

    def _transfer(self) -> Verdict:
        request = self._cargo.request
        with self._dial(protocol.CONTROL) as control, rpc.client(control) as call:
            grant = protocol.VERDICT.decode(call("reserve", protocol.RESERVE.encode(request)))
            if grant.outcome != "granted":
                return grant
            self._notify("granted")
            try:
                checksum = self._send_chunks(grant)
            except _Cancelled:
                call("cancel", protocol.CANCEL.encode(Cancel(grant.lease)))
                raise
            commit = Commit(grant.lease, request.contents, checksum)
            return protocol.VERDICT.decode(call("commit", protocol.COMMIT.encode(commit)))

    def _send_chunks(self, grant: Verdict) -> str:
        checksum, max_chunk_bytes = xxhash.xxh3_128(), self._cargo.request.manifest.max_chunk_bytes
        with (
            self._dial(protocol.DATA) as data,
            transports.chunk_sender(data, grant.lease, self._transport, max_chunk_bytes) as send,
        ):
            for chunk in self._cargo.chunks(grant):
                if self._cargo.released:
                    raise _Cancelled
                if chunk is None:
                    self._changed.wait()
                    self._changed.clear()
                else:
                    checksum.update(chunk)
                    send(chunk)
        return checksum.hexdigest()

    def _dial(self, kind: bytes) -> socket.socket:
        return sockets.dial(self._address, kind, self._token, self._timeout_s)
