"""Lets the master read before it writes.

Waking a stream and writing to its client cost more than a token does. So the streams are woken once no more reports
are coming in. That is at once while the master keeps up. If it falls behind, each write carries several tokens, and it
catches up.
"""

import asyncio
from time import monotonic

from pd_master.token_stream import TokenStream

_QUIET_TURNS = 4  # of the event loop, in which a report that waits in a socket reaches the dispatcher
_LONGEST_HOLD_S = 0.1


class Courier:
    def __init__(self) -> None:
        self._streams: dict[TokenStream, None] = {}
        self._quiet_turns = 0
        self._due_at = 0.0

    def note(self, stream: TokenStream) -> None:
        if not self._streams:
            self._due_at = monotonic() + _LONGEST_HOLD_S
            asyncio.get_running_loop().call_soon(self._take_turn)
        self._streams[stream] = None
        self._quiet_turns = 0

    def _take_turn(self) -> None:
        self._quiet_turns += 1
        if self._quiet_turns < _QUIET_TURNS and monotonic() < self._due_at:
            asyncio.get_running_loop().call_soon(self._take_turn)
            return
        for stream in self._streams:
            stream.wake()
        self._streams.clear()
