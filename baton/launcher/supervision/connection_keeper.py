"""Holds clients' connections open while the master restarts. `baton_common.net.handover` has the protocol."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from baton_common.net.handover import HandoverMessage, WriteJournal, carried_bytes
from baton_common.net.listeners import raise_open_files_limit
from baton_common.system.memfd import create_memfd

_MAX_CRASHES = 2  # a request that has seen more may be what causes them
_OWN_FILES = 512  # descriptors that the launcher needs for itself


class ConnectionKeeper:
    """Each master's channel has a thread, since the launcher's own loop may be busy starting nodes."""

    def __init__(self) -> None:
        self._max_kept = (raise_open_files_limit() - _OWN_FILES) // 2
        self._orphans: list[HandoverMessage] = []
        self._thread: threading.Thread | None = None

    @contextmanager
    def for_new_master(self) -> Iterator[tuple[int, ...]]:
        """Yields the descriptors of a channel and a journal for the master to inherit, or none if there can be none."""
        try:
            journal = create_memfd("journal-of-baton")
        except OSError:
            yield ()
            return
        os.ftruncate(journal, WriteJournal.SIZE_BYTES)
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if self._thread is not None:
            self._thread.join()  # which is soon, since its master has exited
        self._thread = threading.Thread(target=self._serve, args=(ours, WriteJournal(journal)), daemon=True)
        try:
            yield theirs.fileno(), journal
        finally:
            theirs.close()
            os.close(journal)
            self._thread.start()

    def _serve(self, channel: socket.socket, journal: WriteJournal) -> None:
        kept: dict[int, HandoverMessage] = {}
        with channel, suppress(ConnectionError):
            while self._orphans:
                self._orphans[-1].send(channel)
                self._orphans.pop().close()
            while message := HandoverMessage.receive(channel):
                if dropped := kept.pop(message.slot, None):
                    dropped.close()
                if len(message.descriptors) == 2 and len(kept) < self._max_kept:
                    kept[message.slot] = message
                else:
                    message.close()
        for message in kept.values():
            event_id = _last_event_id(message, journal)
            if event_id is None or message.crashes == _MAX_CRASHES:
                message.close()
            else:
                self._orphans.append(message._replace(crashes=message.crashes + 1, event_id=event_id))


def _last_event_id(message: HandoverMessage, journal: WriteJournal) -> str | None:
    with suppress(OSError), socket.socket(fileno=os.dup(message.descriptors[0])) as connection:
        return journal.event_id_at(message.slot, carried_bytes(connection))
    return None
